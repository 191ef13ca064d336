"""The one learner, and the networks, optimisers and statistics that it trains."""
