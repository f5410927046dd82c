# pyproject.toml is the one list of dependencies. This adds Python and make, and installs the checkout.
name: reliamatch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - make
  - pip:
      - --editable .[dev]
