# Ray for a large table, a given address, or inside a Ray job; otherwise in process.
name: auto
