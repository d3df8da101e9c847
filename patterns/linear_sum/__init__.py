"""Low-rank adapters beside a layer."""
