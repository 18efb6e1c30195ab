MILEPOST := -e .

include envs/envs.mk

.PHONY: test test-all quick check-gpu lint docs lock

test: SELECT := -m "not long"
test-all: export MILEPOST_EVERY_FAMILY := 1
test test-all: env $(VENV)/vllm/installed $(VENV)/transformer-engine/installed $(VENV)/trl/installed
	$(BIN)/pytest $(SELECT) --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: env $(VENV)/trl/installed
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile

# Builds both environments for GPU nodes, and tries them as far as a machine without a GPU can.
check-gpu: env-gpu env-vllm
	$(VENV)-gpu/bin/python -m pytest tests/gpu_environment

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow

# Both are written from the recipe's types.
docs: env
	$(BIN)/milepost schema > config/recipe.schema.json
	$(BIN)/milepost schema --markdown > docs/settings.md

# Versions already in the lock file stay; pass UPGRADE=--upgrade to move them.
lock: | $(UV)
	$(UV) --config-file envs/uv.toml pip compile envs/milepost.in pyproject.toml --quiet --universal \
		--python-version 3.12 --no-header --no-annotate --output-file envs/milepost.lock $(UPGRADE)
	$(UV) --config-file envs/uv.toml pip compile envs/milepost.in envs/gpu.in pyproject.toml --quiet \
		--python-platform x86_64-manylinux_2_34 --python-version 3.12 --no-header --no-annotate \
		--output-file envs/gpu.lock $(UPGRADE)
	$(UV) --no-config pip compile envs/vllm.in --quiet --python-platform x86_64-manylinux_2_34 \
		--python-version 3.12 --no-header --no-annotate --output-file envs/vllm.lock $(UPGRADE)

$(VENV)/installed: pyproject.toml

include tests/rollout/vllm.mk

# Transformer Engine's Python without its kernels, for the emulation in the tests.
$(VENV)/transformer-engine/installed: envs/gpu.lock | $(VENV)/installed
	rm -rf $(@D)
	$(UV) pip install --python $(VENV) --quiet --no-deps --target $(@D) -c envs/gpu.lock \
		transformer-engine ml-dtypes nvdlfw-inspect onnx onnx-ir onnxscript
	touch $@

# The tests read the real chat templates that TRL ships.
$(VENV)/trl/installed: | $(VENV)/installed
	$(UV) pip install --python $(VENV) --quiet --no-deps --target $(@D) trl==1.20.0
	touch $@
