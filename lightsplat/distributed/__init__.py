"""Several processes: agreeing, sharding and editing rows together."""
