/* For `import model`, Python takes model.so before model.py. So the library is also an extension
 * module, whose whole content is model.py.
 *
 * The types are those of Python's stable ABI. Its functions are weak, since other hosts lack them.
 */

__attribute__((weak)) void *PyModuleDef_Init(void *definition);
__attribute__((weak)) void *PyModule_GetDict(void *module);
__attribute__((weak)) void *Py_CompileString(const char *source, const char *file, int mode);
__attribute__((weak)) void *PyEval_EvalCode(void *code, void *globals, void *locals);
__attribute__((weak)) void Py_DecRef(void *object);

enum { PY_MOD_EXEC = 2, PY_FILE_INPUT = 257 };

struct python_slot {
  int kind;
  int (*function)(void *module);
};

struct python_module {
  void *base[5];
  const char *name;
  const char *doc;
  intptr_t state_bytes;
  void *methods;
  const struct python_slot *slots;
  void *collection[3];
};

static int run_model_py(void *module) {
  const char *source =
      "from importlib.machinery import SourceFileLoader\n"
      "exec(SourceFileLoader(__name__, __file__.removesuffix('so') + 'py').get_code(__name__))\n";
  void *names = PyModule_GetDict(module);
  void *code = Py_CompileString(source, "<model.so>", PY_FILE_INPUT);
  void *result = code ? PyEval_EvalCode(code, names, names) : NULL;
  Py_DecRef(code);
  Py_DecRef(result);
  return result ? 0 : -1;
}

ENTRY void *PyInit_model(void) {
  static const struct python_slot slots[] = {{PY_MOD_EXEC, run_model_py}, {0, NULL}};
  static struct python_module definition = {.name = "model", .slots = slots};
  return PyModuleDef_Init(&definition);
}
