import numpy as np


class CostedMenu:
    def __init__(self, layouts):
        self.layouts = layouts

    @classmethod
    def of(cls, layouts, target):
        return cls(layouts)

    @property
    def configs(self):
        return [l.config for l in self.layouts]

    def subset(self, idx):
        return CostedMenu([self.layouts[i] for i in idx])

    def microseconds(self, ws):
        t = np.array([(l.tile[0], l.tile[1], *l.cluster, l.split_k) for l in self.layouts], np.float32).T[:, :, None]
        tm, tn, cm, cn, sk = t
        m, n, k, b, s = np.array(ws, np.float32).T[:, None, :]
        slots = np.floor(s / (cm * cn * sk))
        with np.errstate(divide="ignore"):
            waves = np.ceil(b * np.ceil(m / tm / cm) * np.ceil(n / tn / cn) / slots)
        return waves * (
            (np.maximum(tm * tn / 32, 2 * (tm + tn)) + 0.3 * (tm / cn + tn / cm)) * np.ceil(k / 64 / sk)
            + tm * tn / 16
            + 300 * sk
        )
