"""Monitoring and run control: the HTTP API, its client, the metrics, the page and the report."""
