"""Predicting what a layout transform costs. Nothing here imports TVM."""
