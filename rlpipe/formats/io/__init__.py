"""Read the containers that formats are stored in: HDF5, Arrow, zarr, pickles, JSON, images and video."""
