# `make run` plans the example site and `make test` runs the tests. Both first set up .venv with uv, which finds or
# downloads the interpreter that .python-version names.

# Any Python: it only installs uv, if uv is not on the path.
PYTHON ?= python3
# On Linux, PyPI's PyTorch brings several GB of CUDA. For the CPU build, set this to PyTorch's CPU index.
TORCH_INDEX ?=
# uv compiles no bytecode by default, and every start is twice as slow where Python may not write its own.
export UV_COMPILE_BYTECODE ?= true

UV_VERSION := 0.14.0
LOCAL_UV := .uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test check bench docs pin

install: $(INSTALLED)

run: $(INSTALLED)
	@$(BIN)/joulery demo --out runs/demo

# Without cached bytecode, each worker rewrites every test's assertions, and each subprocess compiles the project.
test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins every dependency to its latest compatible release.
pin: | $(filter $(LOCAL_UV),$(UV))
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-annotate --custom-compile-command "make pin" \
		pyproject.toml --output-file constraints.txt

# An editable install is an import hook. Type checkers do not see it, and any directory named like a package shadows it,
# so a .pth file also puts the checkout on the import path.
$(INSTALLED): pyproject.toml constraints.txt .python-version | $(filter $(LOCAL_UV),$(UV))
	@echo "Installing Joulery into .venv"
	@$(UV) venv --quiet --clear .venv
	@$(UV) pip install --quiet --python .venv --constraints constraints.txt --editable ".[dev]" \
		$(if $(TORCH_INDEX),--index $(TORCH_INDEX) --index-strategy unsafe-best-match)
	@pwd >"$$($(BIN)/python -c "import site; print(site.getsitepackages()[0])")/joulery-checkout.pth"
	@touch $@

# A Python without venv's ensurepip, such as Debian's, may still have pip.
$(LOCAL_UV):
	@echo "Installing uv into .uv"
	@if $(PYTHON) -m venv .uv >/dev/null 2>&1; then .uv/bin/python -m pip install -qq uv==$(UV_VERSION); \
		else $(PYTHON) -m pip install -qq --upgrade --target .uv uv==$(UV_VERSION); fi
