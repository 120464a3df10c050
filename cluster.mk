OPENMPI_ENV := .venv-openmpi
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)

OPENMPI_TESTS := tests/openmpi tests/hdf5 tests/store/test_checkpoint.py tests/training/test_resume.py \
	tests/training/test_stopping.py tests/training/test_failures.py tests/training/test_launch.py tests/cli/test_doctor.py \
	tests/strategy/test_free_running.py
OPENMPI_OPTIONS := OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_ALLOW_RUN_AS_ROOT=1 \
	OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

.PHONY: test-openmpi test-slurm

# The other HDF5 route, for checkpoints that cross, comes from .venv.
test-openmpi: $(OPENMPI_ENV)/.installed $(ENV)
	$(OPENMPI_OPTIONS) PATH="$(CURDIR)/$(OPENMPI_ENV)/bin:$$PATH" $(MPI_PYTEST)
	$(OPENMPI_OPTIONS) $(OPENMPI_ENV)/bin/python -m pytest $(OPENMPI_TESTS) $(FLAGS)

test-slurm: $(TEST_ENV)
	$(PY) -m pytest tests/slurm $(FLAGS)

$(OPENMPI_ENV)/.installed: pyproject.toml
	@test -n "$(CONDA)" || { echo "make test-openmpi takes Open MPI and an MPI-built h5py from conda-forge." \
		"Put micromamba or conda on PATH." >&2; exit 2; }
	test -x $(OPENMPI_ENV)/bin/mpirun || "$(CONDA)" create --quiet --yes --prefix "$(CURDIR)/$(OPENMPI_ENV)" \
		--override-channels --channel conda-forge python=3.12 pip mpi4py 'h5py=*=mpi_openmpi*'
	$(OPENMPI_ENV)/bin/python -m pip install --quiet --editable '.[test]'
	touch $@
