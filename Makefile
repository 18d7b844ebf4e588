# The two TVMs cannot share an environment, so each gets its own.
PYTHON ?= python3
RELAY := .venv-relay/bin
RELAX := .venv-relax/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal --durations 10
# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
BYTECODE := -m compileall -q tvm_graph_tuner_ext
# These are slow, and test code that is the same under both TVMs. They run under Relax alone.
UNDER_RELAX_ALONE := \
	tests/both/test_mutants.py \
	tests/both/test_cli.py::test_a_killed_run_resumes_and_delivers \
	tests/both/test_plan_checks.py::test_a_mutated_plan_is_refused_or_right \
	tests/both/test_profile.py::test_a_killed_job_resumes \
	tests/both/test_profile.py::test_boards_share_the_job_and_one_may_drop_out

.PHONY: demo test lint test-relay test-relax tools

demo: .venv-relay/installed
	$(RELAY)/tvm-graph-tuner tune resnet-18 -o out/resnet-18 --budget 45 --baseline onnxruntime

test: lint test-relay test-relax

lint: .venv-relay/installed-test
	$(RELAY)/ruff check .
	$(RELAY)/ruff format --check .
	$(RELAY)/lint-imports
	$(RELAY)/mypy

test-relay: .venv-relay/installed-test tools
	$(RELAY)/python $(BYTECODE)
	$(RELAY)/python $(PYTEST) $(addprefix --deselect ,$(UNDER_RELAX_ALONE))

# Only the older onnx of the Relay environment ships ONNX's test cases.
test-relax: .venv-relax/installed-test tools
	$(RELAX)/python $(BYTECODE)
	ONNX_PACKAGE=$$($(RELAY)/python -c "import onnx; print(*onnx.__path__)") \
	$(RELAX)/python $(PYTEST) tests/relax tests/both

# qemu and a browser. Where they cannot be installed, their tests are skipped.
tools: .venv-relay/installed-test .venv-relax/installed-test
	-.ci/emulation $(RELAY)/python
	-.ci/emulation $(RELAX)/python
	-.ci/browser

.PRECIOUS: .venv-%/installed
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".[$*]"
	touch $@

.venv-%/installed-test: .venv-%/installed
	.venv-$*/bin/pip install --quiet --editable ".[$*,test]"
	touch $@
