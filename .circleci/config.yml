version: 2.1

# Tests on real files run where the project's RLPIPE_TEST_DATA variable names a folder of them, and skip elsewhere.

executors:
  cpu:
    docker:
      - image: cimg/python:3.11
    resource_class: large
    environment:
      RLPIPE_OFFLINE: "1"
  gpu:
    machine:
      image: linux-cuda-12:default
    resource_class: gpu.nvidia.medium
    environment:
      RLPIPE_OFFLINE: "1"
      RLPIPE_TEST_GPU: "1" # a missing GPU fails a test instead of skipping it

commands:
  prepare:
    parameters:
      torch:
        type: string
        default: ""
    steps:
      - checkout
      - run: bash scripts/install_system_packages.sh
      - run: make setup TORCH=<< parameters.torch >>

  prepare-gpu:
    steps:
      - run: pyenv install --skip-existing 3.11 && pyenv global 3.11
      - prepare:
          torch: cu126 # PyPI's build needs a CUDA 13 driver, and this image has CUDA 12

jobs:
  lint:
    executor: cpu
    steps:
      - prepare
      - run: make lint

  cpu:
    executor: cpu
    steps:
      - prepare
      - run: make test ARGS=--junitxml=results/junit.xml
      - run: make test-install
      - run: make test-slow
      - store_test_results:
          path: results

  oldest:
    executor: cpu
    steps:
      - checkout
      - run: bash scripts/install_system_packages.sh
      - run: make test-oldest ARGS=--junitxml=results/junit.xml
      - store_test_results:
          path: results

  gpu:
    executor: gpu
    parameters:
      target:
        type: string
    steps:
      - prepare-gpu
      - run: make << parameters.target >> ARGS=--junitxml=results/junit.xml
      - store_test_results:
          path: results

  gpu-bench:
    executor: gpu
    steps:
      - prepare-gpu
      - run: make bench-gpu

workflows:
  checks:
    jobs:
      - lint
      - cpu
      - oldest
      - gpu-bench:
          requires: [lint]
      - gpu:
          name: gpu-<< matrix.target >>
          requires: [lint]
          matrix:
            parameters:
              target: [test-d4rl, test-amp, test-end-to-end, test-gpu]
