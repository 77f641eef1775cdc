"""Whether an adapter's sites mean what their names say."""
