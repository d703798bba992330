PYTHON ?= python3
VENV := .venv/.installed
ENVS ?= /tmp/uws-crop-versions
RESOLUTIONS ?= lowest-direct highest
QUICK ?= tests/subspace tests/corpus tests/lab/reading/test_formats.py tests/filtering/test_rows.py tests/anchoring tests/testbed/kernels \
	tests/lab/sweeps/test_sweep.py::test_a_lost_scheduler_is_named \
	--ignore tests/anchoring/test_sft.py -k "not (two_processes or spawned or thread_count)"
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export JUPYTER_PREFER_ENV_PATH := 1

.PHONY: setup run test versions lab export site benchmark lock lint sync examples

setup: $(VENV)  ## install the package and every extra into .venv

run: $(VENV)  ## train and probe one crop policy
	.venv/bin/papermill nbs/run.ipynb -p policy whole

test: lint sync examples  ## every check
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -rs --numprocesses logical --maxprocesses 4 --dist loadfile

versions: $(VENV)  ## the quick tests at the lower bounds and at the newest versions, in environments under ENVS
	@failed=; for resolution in $(RESOLUTIONS); do \
		env="$(ENVS)/$$resolution"; echo "== $$resolution, in $$env"; \
		uv venv --quiet --allow-existing --python "$(PYTHON)" "$$env" && \
		uv pip install --quiet --python "$$env" --upgrade --resolution $$resolution --editable ".[hf,studies,cluster]" && \
		uv pip install --quiet --python "$$env" pytest hypothesis && \
		PATH="$$env/bin:$$PATH" OMP_NUM_THREADS=1 "$$env/bin/pytest" -q --tb=short --continue-on-collection-errors $(QUICK) || failed="$$failed $$resolution"; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# Installed only here: one of JupyterLab's dependencies adds over a second to every papermill command.
lab: $(VENV)  ## open the notebooks
	.venv/bin/pip install --quiet --constraint constraints.txt jupyterlab
	.venv/bin/jupyter lab nbs

export: $(VENV)  ## write uws_crop/ from nbs/lib
	.venv/bin/nbdev-export

site: $(VENV)  ## render the website into _site/, and test it in a browser
	website/build
	.venv/bin/pip install --quiet --constraint constraints.txt selenium
	.venv/bin/pytest -q website/test_site.py

benchmark: $(VENV)  ## time every feature; PARTS="step scores" chooses some
	@.venv/bin/python benchmarks/wide.py $(PARTS)

lint: $(VENV)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# Exporting into an empty folder also finds a module that no notebook writes.
sync: $(VENV)
	@copy=$$(mktemp -d) && trap 'rm -r "$$copy"' EXIT && mkdir "$$copy/uws_crop" && cp -R nbs pyproject.toml "$$copy" && \
	cp uws_crop/__init__.py uws_crop/py.typed "$$copy/uws_crop" && (cd "$$copy" && nbdev-export) && \
	diff -r -x __pycache__ -x _modidx.py -x starter uws_crop "$$copy/uws_crop" || { echo "uws_crop/ is out of date: make export"; exit 1; }

examples: $(VENV)
	OMP_NUM_THREADS=1 .venv/bin/nbdev-test

lock:  ## pin what .venv holds
	.venv/bin/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(VENV): pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[dev,studies,cluster]"
	touch $@
