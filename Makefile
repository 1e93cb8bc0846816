BUILD = build
CMAKE_FLAGS =
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = A quern is a pair of stones for grinding grain by hand. To make bread, you first
export MODEL PROMPT

CONFIGURE = cmake -S . -G Ninja --log-level=NOTICE $(CMAKE_FLAGS)
CTEST = ctest --output-on-failure --no-tests=error --parallel $(shell nproc)

.PHONY: quern setup configure all run test lint sanitize gpu-sanitize clean
.NOTPARALLEL:

quern: configure
	cmake --build $(BUILD) --target quern

setup:
	@scripts/setup.sh build

configure: setup
	$(CONFIGURE) -B $(BUILD)

all: configure
	cmake --build $(BUILD)

run: quern
	$(BUILD)/bin/quern run "$$MODEL" "$$PROMPT" --max-tokens 96

test: all
	@scripts/setup.sh test
	$(CTEST) --test-dir $(BUILD)
	QUERN=$(abspath $(BUILD))/bin/quern .venv/bin/pytest

lint: configure
	@scripts/setup.sh lint
	scripts/lint.sh $(BUILD)

sanitize: setup
	$(CONFIGURE) -B $(BUILD)/sanitize -DQUERN_SANITIZE=ON -DQUERN_CUDA=OFF
	cmake --build $(BUILD)/sanitize
	$(CTEST) --test-dir $(BUILD)/sanitize

gpu-sanitize: configure
	cmake --build $(BUILD) --target quern
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(BUILD)/bin/quern selftest --device cuda --cases 2 --skip huge || exit; \
	done

clean:
	cmake --build $(BUILD) --target clean
