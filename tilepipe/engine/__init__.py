"""File-to-file jobs: plan, Dask graph, cluster and run."""
