"""Plain sentences from Python's reference manual (Python Software Foundation licence)."""

import pydoc_data.topics
import re


def sentences(count: int) -> list[str]:
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z]+(?: [a-z]+,?){6,24}\.", text)
    return list(dict.fromkeys(found))[:count]
