PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest

# What `make reproduce` trains, and where.
TASKS := $(foreach robot,halfcheetah hopper walker2d,$(foreach data,medium medium-replay medium-expert,$(robot)-$(data)-v2))
ALGOS := bc bc_best td3_bc awac cql iql rebrac dt
SEEDS := 0 1 2 3
OUT := runs/reproduce

.PHONY: setup demo test test-quick test-d4rl test-amp test-end-to-end test-gpu test-slow test-install lint bench bench-gpu reproduce

setup: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --upgrade pip
	$(BIN)/python -m pip install --editable '.[adroit,aloha,highway,pettingzoo,pusht,umi,xarm,onnx,slurm,tensorboard,wandb,d4rl,dev]'
	$(BIN)/python -m pip install --no-deps gym-xarm==0.1.1 # it declares a MuJoCo that it does not need
	touch $@

.peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/python -m pip install --requirement $<
	touch $@

demo: setup
	$(BIN)/python -m rlpipe.train task=walker2d-demo $(ARGS)

test: setup
	$(PYTEST) -n 2 --dist worksteal $(ARGS)

test-quick: setup
	$(PYTEST) -n 2 --dist worksteal -m 'not (slow or end_to_end or heavy)' $(ARGS)

test-d4rl: setup
	$(PYTEST) -m d4rl $(ARGS)

test-amp: setup
	$(PYTEST) -m amp $(ARGS)

test-end-to-end: setup
	$(PYTEST) -m end_to_end $(ARGS)

test-gpu: setup
	RLPIPE_TEST_GPU=1 $(PYTEST) -n 2 --dist worksteal -m 'gpu and not slow' $(ARGS)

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
	$(BIN)/python benchmarks/update_speed.py $(ARGS)
	$(BIN)/python benchmarks/sample_speed.py
	$(BIN)/python benchmarks/start_speed.py
	$(BIN)/python benchmarks/load_speed.py
	$(BIN)/python benchmarks/online_speed.py
	$(BIN)/python benchmarks/frame_speed.py
	$(BIN)/python benchmarks/frame_memory.py
	$(BIN)/python benchmarks/minari_speed.py
	$(BIN)/python benchmarks/window_memory.py
	$(BIN)/python benchmarks/seeds_speed.py
	$(BIN)/python benchmarks/run_memory.py

bench-gpu: setup
	$(BIN)/python benchmarks/gpu_speed.py $(ARGS)

reproduce: setup
	bash scripts/reproduce.sh $(BIN)/python '$(OUT)' '$(TASKS)' '$(ALGOS)' '$(SEEDS)' $(ARGS)
