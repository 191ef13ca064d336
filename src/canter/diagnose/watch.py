class Watch:
    def __init__(self, pool): pass
    def after_round(self, *a): return []
