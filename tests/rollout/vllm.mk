# A vLLM that runs on a CPU, in a folder that the tests lay over the environment: the official wheel, and a few
# kernels from the official source archive. pylock.toml says where the index keeps that archive.
$(VENV)/vllm/installed: envs/vllm.tests envs/vllm.lock tests/rollout/vllm_build.py | $(VENV)/installed
	rm -rf $(@D)
	$(UV) pip install --python $(VENV) --quiet --no-deps --target $(@D) -c envs/vllm.lock -r envs/vllm.tests
	echo vllm | $(UV) pip compile - --python $(VENV) --quiet --no-deps -c envs/vllm.lock -o $(@D)/pylock.toml
	$(BIN)/python tests/rollout/vllm_build.py $(@D)/pylock.toml $(@D)
	touch $@
