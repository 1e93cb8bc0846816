BUILD = build
CMAKE_FLAGS =
PREFIX = /usr/local
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = How is bread made? Answer in two sentences.
export MODEL PROMPT

CONFIGURE = cmake -S . -G Ninja --log-level=NOTICE $(CMAKE_FLAGS)
WITH_PYTHON = -DQUERN_PYTHON=ON -DPython_EXECUTABLE=$(abspath .venv/bin/python)
# The tests never go without the Metal emulator where it can run.
WITH_EMULATOR = $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),-DQUERN_METAL_EMULATOR=ON)
CTEST = ctest --output-on-failure --no-tests=error --parallel $(shell nproc)

.PHONY: quern setup setup-tests configure configure-python all install run stub test lint sanitize gpu-sanitize arm clean
.NOTPARALLEL:

quern: configure
	cmake --build $(BUILD) --target quern

setup:
	@scripts/setup.sh build

setup-tests: setup
	@$(if $(WITH_EMULATOR),scripts/setup.sh emulator)

configure: setup
	$(CONFIGURE) -B $(BUILD)

configure-python: setup-tests
	@scripts/setup.sh python
	$(CONFIGURE) -B $(BUILD) $(WITH_PYTHON) $(WITH_EMULATOR)

all: configure-python
	cmake --build $(BUILD)

install: configure
	cmake --build $(BUILD) --target quern quern_shared
	cmake --install $(BUILD) --prefix "$(PREFIX)"

stub: configure-python
	cmake --build $(BUILD) --target quern_python
	PYTHONPATH=$(BUILD)/python .venv/bin/python scripts/write_stub.py python/quern/_quern.pyi

run: quern
	$(BUILD)/bin/quern run "$$MODEL" "$$PROMPT" --max-tokens 96

test: all
	@scripts/setup.sh test
	$(CTEST) --test-dir $(BUILD)
	QUERN=$(abspath $(BUILD))/bin/quern .venv/bin/pytest -o pythonpath=$(BUILD)/python

lint: configure-python
	@scripts/setup.sh lint
	scripts/lint.sh $(BUILD)

sanitize: setup-tests
	$(CONFIGURE) -B $(BUILD)/sanitize -DQUERN_SANITIZE=ON -DQUERN_CUDA=OFF $(WITH_EMULATOR)
	cmake --build $(BUILD)/sanitize
	$(CTEST) --test-dir $(BUILD)/sanitize

gpu-sanitize: configure
	cmake --build $(BUILD) --target quern
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(BUILD)/bin/quern selftest --device cuda --cases 2 --skip huge || exit; \
	done

# qemu can't start a thread in a forked child.
arm: configure
	@scripts/setup.sh arm
	cmake -S tests/arm -G Ninja --log-level=NOTICE -B $(BUILD)/arm
	cmake --build $(BUILD)/arm
	$(CTEST) --test-dir $(BUILD)/arm --exclude-regex Forked

clean:
	cmake --build $(BUILD) --target clean
