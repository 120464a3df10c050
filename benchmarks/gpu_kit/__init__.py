"""`make gpu-kit`: gpu-check in a folder that needs neither a network nor an MPI."""
