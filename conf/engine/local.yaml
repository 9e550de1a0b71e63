# In this process.
name: local
