import re

import pytest

from tests import supported


@pytest.mark.skipif(supported.VERSIONS not in supported.PAGE.read_text(), reason="the page is for other releases")
def test_the_list_is_current():
    listed, now = (set(re.findall(r"`\w+`", text)) for text in (supported.PAGE.read_text(), supported.page()))
    assert listed <= now <= listed | {"`sumprod`"}  # which came with Python 3.12
