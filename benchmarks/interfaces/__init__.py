"""Every feature through every interface, each beside a peer or a floor."""
