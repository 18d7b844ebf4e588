"""A model as autotvm and AlterOpLayout see it, for the drop-in tuners."""
