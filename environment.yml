name: diffmagic
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - autograd>=1.9.1,<1.10
  - c-compiler
  - cloudpickle>=3
  - cython>=3.1
  - dask-core
  - distributed
  - ipykernel>=6.17
  - ipython>=7.34
  - jupyterlab>=4
  - matplotlib-base>=3.9
  - llvmlite>=0.43
  - numpy>=2.0
  - pandas
  - psutil
  - python-xxhash>=3
  - scipy>=1.13
  - pip
  - pip:
      - .
