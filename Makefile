PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
QUICK := -n 2 --dist worksteal -m 'not (slow or slurm or end_to_end or heavy)'
EXTRAS := adroit,aloha,highway,metaworld,ogbench,pettingzoo,pusht,umi,xarm,onnx,pretrained,serve,slurm,tensorboard,wandb,d4rl,dev
# Each of these declares a MuJoCo or a NumPy that it does not need.
WITHOUT_DEPENDENCIES := --no-deps gym-xarm==0.1.1 d4rl==1.1 metaworld==3.1.2 openpi-client==0.1.2

# TORCH=cpu, or a CUDA version such as TORCH=cu126, installs that build of PyTorch in place of PyPI's.
TORCH :=
TORCH_BUILD := --index-url https://download.pytorch.org/whl/$(TORCH) 'torch>=2.11,<2.15' torchvision

# Installs into the environment that the rule makes, with uv if it is there.
UV := $(shell command -v uv)
FAST_INSTALL = $(if $(UV),$(UV) pip install --python $(@D)/bin/python,$(@D)/bin/python -m pip install) $(BYTECODE)
# Python compiles only the modules that are used, unless it may not keep the result.
BYTECODE := $(if $(PYTHONDONTWRITEBYTECODE),--compile,--no-compile)

# What `make reproduce` trains, and where.
TASKS := $(foreach robot,halfcheetah hopper walker2d,$(foreach data,medium medium-replay medium-expert,$(robot)-$(data)-v2))
ALGOS := bc bc_best td3_bc awac cql iql rebrac dt
SEEDS := 0 1 2 3
OUT := runs/reproduce

.PHONY: setup demo test test-quick test-d4rl test-amp test-end-to-end test-gpu test-compiled test-slow test-install test-oldest test-slurm lint bench bench-all bench-gpu reproduce

setup: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --upgrade pip
	$(if $(TORCH),$(BIN)/python -m pip install $(TORCH_BUILD))
	$(BIN)/python -m pip install --editable '.[$(EXTRAS)]'
	$(BIN)/python -m pip install $(WITHOUT_DEPENDENCIES)
	touch $@ .venv/installed-core

.venv/installed-core: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(if $(TORCH),$(FAST_INSTALL) $(TORCH_BUILD))
	$(FAST_INSTALL) --editable .
	touch $@

.oldest/installed: pyproject.toml setup.py
	$(PYTHON) -m venv --clear .oldest
	$(PYTHON) scripts/lowest_versions.py > .oldest/constraints.txt
	$(FAST_INSTALL) --constraint .oldest/constraints.txt --editable '.[$(EXTRAS)]'
	$(FAST_INSTALL) $(WITHOUT_DEPENDENCIES)
	touch $@

.peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/python -m pip install --requirement $<
	touch $@

demo: .venv/installed-core
	$(BIN)/python -m rlpipe.train task=maze2d-demo $(ARGS)

test: setup
	$(PYTEST) -n 2 --dist worksteal $(ARGS)

test-quick: setup
	$(PYTEST) $(QUICK) $(ARGS)

test-oldest: .oldest/installed
	.oldest/bin/python -m pytest $(QUICK) $(ARGS)

test-slurm: setup
	bash scripts/with_slurm.sh $(PYTEST) -m slurm $(ARGS)

test-d4rl: setup
	$(PYTEST) -m d4rl $(ARGS)

test-amp: setup
	$(PYTEST) -m amp $(ARGS)

test-end-to-end: setup
	$(PYTEST) -m end_to_end $(ARGS)

test-gpu: setup
	RLPIPE_TEST_GPU=1 $(PYTEST) -n 2 --dist worksteal -m 'gpu and not slow' $(ARGS)

test-compiled: setup
	$(PYTEST) -n 2 --dist worksteal -m 'not gpu' -k '(test_compiled_matches_eager or test_stacks_on) and inductor or compiles_again' $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

test-install: setup
	bash scripts/check_install.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .peers/installed
	mkdir -p runs
	$(BIN)/python benchmarks/update_speed.py --json runs/update_speed.json $(ARGS)
	$(BIN)/python benchmarks/draw_update_speed.py runs/update_speed.json runs/update_speed.png

bench-all: bench
	$(BIN)/python benchmarks/eval_speed.py
	$(BIN)/python benchmarks/sample_speed.py
	$(BIN)/python benchmarks/start_speed.py
	$(BIN)/python benchmarks/load_speed.py
	$(BIN)/python benchmarks/table_speed.py
	$(BIN)/python benchmarks/online_speed.py
	$(BIN)/python benchmarks/frame_speed.py
	$(BIN)/python benchmarks/frame_memory.py
	$(BIN)/python benchmarks/video_speed.py
	$(BIN)/python benchmarks/minari_speed.py
	$(BIN)/python benchmarks/window_memory.py
	$(BIN)/python benchmarks/seeds_speed.py
	$(BIN)/python benchmarks/run_memory.py

bench-gpu: setup
	$(BIN)/python benchmarks/gpu_speed.py $(ARGS)

reproduce: setup
	bash scripts/reproduce.sh $(BIN)/python '$(OUT)' '$(TASKS)' '$(ALGOS)' '$(SEEDS)' $(ARGS)
