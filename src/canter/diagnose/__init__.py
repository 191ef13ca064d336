"""Why a run is slow or does not learn: findings from its timings and its data, and the doctor."""
