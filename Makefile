# The two TVMs cannot share an environment, so each gets its own.
PYTHON ?= python3
RELAY := .venv-relay/bin
RELAX := .venv-relax/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal --durations 10
# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
BYTECODE := -m compileall -q tvm_graph_tuner_ext
# These are slow, and test code that is the same under both TVMs. They run under Relax alone.
# Each stands for every test whose name begins so.
UNDER_RELAX_ALONE := \
	tests/both/test_mutants.py \
	tests/both/test_unread_work.py \
	tests/both/test_data_dependent.py::test_loops_that_stop_grow_swap_and_nest \
	tests/both/test_data_dependent.py::test_sorts_and_choices_in_plain_loops \
	tests/both/test_data_dependent.py::test_withdrawn_ops \
	tests/both/test_onnx_random.py::test_a_random_graph_with_open_sizes[1 \
	tests/both/test_onnx_random.py::test_a_random_graph_with_open_sizes[21 \
	tests/both/test_rivals.py::test_a_kernel_counts_for_each_step \
	tests/both/test_verification.py::test_a_misread_file \
	tests/both/test_verification.py::test_a_model_that_blows_roundings_up \
	tests/both/test_verification.py::test_what_no_input_exercised_is_said \
	tests/both/test_cli.py::test_a_killed_run_resumes_and_delivers \
	tests/both/test_delivery.py::test_only_the_layer_at_fault_takes_its_plain_form \
	tests/both/test_delivery.py::test_only_the_winograd_layer_at_fault_steps_back \
	tests/both/test_devices.py::test_a_crash_or_a_hang_costs_one_job \
	tests/both/test_devices.py::test_boards_behind_a_proxy_are_found_and_measure \
	tests/both/test_devices.py::test_tuning_on_boards_outlives_one_of_them \
	tests/both/test_plan_checks.py::test_a_mutated_plan_is_refused_or_right \
	tests/both/test_profile.py::test_a_killed_job_resumes \
	tests/both/test_profile.py::test_boards_share_the_job_and_one_may_drop_out

.PHONY: demo test lint test-relay test-relax tools system-tools

demo: .venv-relay/installed
	$(RELAY)/tvm-graph-tuner tune resnet-18 -o out/resnet-18 --budget 45 --baseline onnxruntime

# Each installation keeps one core busy, and the tests all.
test:
	$(MAKE) --jobs 3 --output-sync lint tools
	$(MAKE) test-relay test-relax

lint: .venv-relay/installed-test
	$(RELAY)/ruff check .
	$(RELAY)/ruff format --check .
	$(RELAY)/lint-imports
	$(RELAY)/mypy

test-relay: .venv-relay/installed-test tools
	$(RELAY)/python $(BYTECODE)
	$(RELAY)/python $(PYTEST) $(patsubst %,--deselect '%',$(UNDER_RELAX_ALONE))

# Only the older onnx of the Relay environment ships ONNX's test cases.
test-relax: .venv-relax/installed-test tools
	$(RELAX)/python $(BYTECODE)
	ONNX_PACKAGE=$$($(RELAY)/python -c "import onnx; print(*onnx.__path__)") \
	$(RELAX)/python $(PYTEST) tests/relax tests/both

# qemu and a browser. Where they cannot be installed, their tests are skipped.
tools: .venv-relay/tools .venv-relax/tools

system-tools:
	-.ci/emulation
	-.ci/browser

.venv-%/tools: .venv-%/installed-test system-tools
	-.ci/emulation .venv-$*/bin/python

.PRECIOUS: .venv-%/installed .venv-%/installed-test
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".[$*]"
	touch $@

.venv-%/installed-test: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".[$*,test]"
	touch $@
