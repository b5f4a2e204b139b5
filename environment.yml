# conda env create -f environment.yml && conda activate hetu_bn && pip install --no-deps .
name: hetu_bn
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - pip
  - numpy>=2.1.2
  - llvmlite>=0.44
  - platformdirs>=4
  - ml_dtypes>=0.5,!=0.7.0
  - safetensors>=0.5
  - tabulate>=0.9
  - wcwidth
  - python-graphviz>=0.20
  - pillow>=11
  - onednn=*=omp*
