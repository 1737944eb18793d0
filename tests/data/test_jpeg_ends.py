import io

import numpy as np
import pytest

from potstill.data.images import decode
from potstill.errors import UnreadableImage
from tests.support import photo


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"subsampling": 0}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel_data(options):
    photo(3, size=(32, 32)).save(file := io.BytesIO(), "JPEG", quality=90, **options)
    content = file.getvalue()
    whole = decode(content, 32)
    for cut in (1, 2):
        assert np.array_equal(decode(content[:-cut], 32), whole)
    for length in range(1, len(content) - 2):
        with pytest.raises(UnreadableImage):
            decode(content[:length], 32)
