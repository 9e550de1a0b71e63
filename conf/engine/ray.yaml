# Shards on Ray actors. With no address, Ray starts embedded, on loopback.
name: ray
