"""The only package that imports Prefect: tasks, flows, the result cache, artifacts, deployments and the server."""
