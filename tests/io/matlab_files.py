"""Writes MATLAB v7.3 files for tests."""

from tests.optional import require_package


def save_mat_v73(path, variables):
    # hdf5storage depends on h5py, which has no build for Python 3.15.
    require_package("hdf5storage").savemat(path, variables, store_python_metadata=False)
