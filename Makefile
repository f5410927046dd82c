# `make help` lists the targets. docs/reproducing.md explains the variables.
.DEFAULT_GOAL := help

# The interpreter is PYTHON if you give one, else that of an active conda environment other than base, else .venv's.
ifndef PYTHON
ifneq ($(and $(CONDA_PREFIX),$(filter-out base,$(CONDA_DEFAULT_ENV))),)
PYTHON := $(CONDA_PREFIX)/bin/python
INSTALLED := $(CONDA_PREFIX)/.reliamatch-installed
else
PYTHON := .venv/bin/python
INSTALLED := .venv/.reliamatch-installed
endif
endif
export PYTHON

# Every variable on make's command line becomes a notebook parameter, so that a misspelt one is refused and not
# ignored. Values travel through the environment, where neither make nor the shell reads them as code.
FROM_ENVIRONMENT := BUDGET SEEDS DATASETS METHODS SETTINGS DATA OUT SHIPPED DEVICES WORKERS TIME_LIMIT COMPILE \
	METHOD CHANGES FILTERS CONFIDENCE_CONTROL FEATURE_FILTER PSEUDO_LABEL_FILTER SIMILARITY_FILTER AGREEMENT_FILTER \
	CONFIDENCE_FILTER ALPHA TAU0 THRESHOLD SCORE TRIALS SPACE TUNED TENSORBOARD
with_origin = $(foreach name,$2,$(if $(filter $1,$(origin $(name))),$(name)))
GIVEN := $(filter-out PYTHON,$(call with_origin,command,$(.VARIABLES)) $(call with_origin,environment,$(FROM_ENVIRONMENT)))
$(foreach name,$(GIVEN),$(eval override export $(name) := $$(value $(name))))
PARAMETERS := $(foreach name,$(GIVEN),-p "$(name)=$$$(name)")

RELIAMATCH := "$$PYTHON" -m reliamatch
LOCAL := "$${OUT:-paper_results/local}"

.PHONY: help setup demo lab test lint benchmark reproduce ablation tune publish tables pin

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9%-]+:.*## / { sub("%", "NAME", $$1); printf "  make %-20s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo '  Variables: BUDGET (paper, short, cpu, demo, frozen), SEEDS (a count), DATASETS, METHODS (or all), DATA, OUT,'
	@echo '  SHIPPED, TIME_LIMIT, WORKERS, PYTHON. For example: make reproduce-table1 BUDGET=cpu DATASETS=cifar10 SEEDS=1'

setup: $(INSTALLED) ## Install into .venv, or into the active conda environment

ifdef INSTALLED
$(INSTALLED): pyproject.toml
	@test -x "$$PYTHON" || "python$$(cat .python-version)" -m venv .venv 2>/dev/null || python3 -m venv .venv
	"$$PYTHON" -m pip install --editable '.[dev]'
	@touch "$@"
endif

demo: setup ## Table 1 on digits in a minute or two, with no download and no GPU
	@$(RELIAMATCH) demo $(PARAMETERS)

lab: setup ## Open the notebooks in JupyterLab
	@$(RELIAMATCH) lab

reproduce-%: setup ## The notebook of that name: table1, table2, table3, cifar100, figure5, curves, compute or filters
	@$(RELIAMATCH) notebook $* $(PARAMETERS)

reproduce: setup ## Every table and figure of the paper
	@$(RELIAMATCH) notebook paper $(PARAMETERS)

ablation: setup ## One setting beside the full method, such as FEATURE_FILTER=false
	@$(RELIAMATCH) notebook ablation $(PARAMETERS)

tune: setup ## Equally many trials for each of METHODS, on validation data. TUNED=true then uses the winners
	@$(RELIAMATCH) notebook tune $(PARAMETERS)

publish: setup ## Add your finished runs to the shipped records, and redraw
	@$(RELIAMATCH) publish --out $(LOCAL) --budget "$$BUDGET"

tables: setup ## Redraw every shipped table and figure from the records, with no GPU or data
	@$(RELIAMATCH) tables

benchmark: setup ## Time the engine against the usual pipelines
	@$(RELIAMATCH) benchmark --data "$${DATA:-data}" --out $(LOCAL)

pin: setup ## After a change to the training code that moves no weight: keep the shipped records valid
	@"$$PYTHON" -c "from reliamatch.identity.package import pin; pin()"

test: setup ## Run the tests
	@"$$PYTHON" -m pytest

lint: setup ## Check formatting, style and types
	@"$$PYTHON" -m ruff format --check .
	@"$$PYTHON" -m ruff check .
	@"$$PYTHON" -m mypy
