"""Batches that outlive the server: their store, their runner, and Dask workers."""
