"""How far a photo tour is from the true one."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from potstill.data.rooms import NO_ROOM


def corrections(predicted: np.ndarray, true: np.ndarray) -> int:
    """The fewest photos that must be moved, under the best matching of predicted and true rooms.

    A photo without a true room does not count. One that the tour leaves unassigned always has to be moved.
    """
    placed = (true != NO_ROOM) & (predicted != NO_ROOM)
    rows, columns = (np.unique(rooms[placed], return_inverse=True)[1] for rooms in (predicted, true))
    shared = np.zeros((rows.max(initial=0) + 1, columns.max(initial=0) + 1), int)
    np.add.at(shared, (rows, columns), 1)
    rightly_placed = shared[linear_sum_assignment(shared, maximize=True)].sum()
    return int((true != NO_ROOM).sum() - rightly_placed)
