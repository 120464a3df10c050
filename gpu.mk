KIT_PYTHON ?= 3.12
KIT_MACHINE ?= x86_64

.PHONY: gpu-check gpu-kit

# Installs nothing. PATH puts .venv first, where there is one.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(FLAGS)

# Needs only a Python with pip, of any version from 3.11.
gpu-kit:
	$(PYTHON) -m benchmarks.gpu_kit --python $(KIT_PYTHON) --machine $(KIT_MACHINE)
