# Write the output directory only.
name: none
