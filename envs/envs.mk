# The environments, and `make run`. A Makefile includes this after it has set MILEPOST to what pip should install.
VENV := .venv
BIN := $(abspath $(VENV))/bin
UV := $(VENV)/uv/bin/uv
export PATH := $(BIN):$(PATH)

RECIPE ?= quickstart
# The path of a Python 3.12, or the version for uv to find or fetch.
INTERPRETER ?= 3.12
# Under PYTHONDONTWRITEBYTECODE every process would otherwise compile torch again.
BYTECODE ?= --compile-bytecode

.PHONY: run env env-gpu env-vllm

run: env
	$(VENV)/bin/snakemake train_$(RECIPE) --quiet rules host reason

env: $(VENV)/installed

env-gpu: | $(UV)
	sh envs/gpu.sh $(UV) "$(INTERPRETER)" $(VENV)-gpu envs/gpu.lock $(MILEPOST)

env-vllm: | $(UV)
	sh envs/gpu.sh $(UV) "$(INTERPRETER)" $(VENV)-vllm envs/vllm.lock

# Any Python 3 can install uv, which then finds or fetches Python 3.12.
$(UV):
	cd / && python3 -m venv "$(abspath $(VENV))/uv"
	$(VENV)/uv/bin/pip install --quiet uv==0.13.15

$(VENV)/installed: envs/milepost.lock Makefile | $(UV)
	$(UV) venv --quiet --allow-existing --python $(INTERPRETER) $(VENV)
	$(UV) pip install --python $(VENV) --quiet --no-deps $(BYTECODE) -r envs/milepost.lock $(MILEPOST)
	touch $@
