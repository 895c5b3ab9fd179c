"""Showing an address without its secrets.

Cameras put passwords and tokens in the login, the path and the query, under any name. So nothing is hidden for
looking secret: a part is shown only if it is known to be harmless.
"""

import re
from urllib.parse import unquote

HIDDEN = "***"

# An address, or what a typo or pathlib leaves of one. A lone letter before the colon is a drive.
_SCHEME = r"(?:[a-z][a-z0-9+]+[:;]/+|(?:rtsp|rtmp|http)[st]?[:;/]+(?=\S*[@?]))"
_BARE_LOGIN = r"(?=[^\s:/@]{1,64}:[^\s:/]\S{0,512}@)"
_START = re.compile(rf"\s*(?:{_SCHEME}|{_BARE_LOGIN})", re.I)
# A password may hold spaces, so an address in a sentence runs to the line's last @.
_IN_A_SENTENCE = re.compile(
    rf"(?<![\w.])(?:{_SCHEME}|{_BARE_LOGIN})(?:[^\n]{{0,2048}}@)?\S*?(?=[.,:;'\")]*(?:\s|$))", re.I
)

_HOST = re.compile(r"(?:[\w.-]*|\[[0-9a-f:.]+\])(?::(?:\d{1,4}|[0-6]\d{4}|PORT))?", re.I)
_PLAIN_WORDS = (
    "av|axis|cam|camera|ch|channels?|dev|eo|h|high|ir|live|low|main|media|mjpe?g|onvif|path|preview|profile"
    "|realmonitor|rgb|stream|streaming|sub|test|thermal|track|video"
)
_PLAIN_SEGMENT = re.compile(rf"(?:(?:{_PLAIN_WORDS})[-_]?|\d{{1,3}}(?!\d)[-_]?){{0,6}}(?:\.(?:26[45]|amp|sdp))?", re.I)
_PLAIN_KEYS = (
    "address|channel|codec|device|format|fps|framerate|height|host|is-live|latency|num-buffers|pattern|port"
    "|sensor-id|subtype|width"
)
_PLAIN_SETTING = re.compile(rf"(?:{_PLAIN_KEYS})=[\w./()-]*", re.I)
_CAPS = re.compile(rf"(?:video|image|application)/[\w.+()-]+(?::NVMM\))?(?:,(?:{_PLAIN_SETTING.pattern})?)*", re.I)
_PIPELINE_WORD = re.compile(r"""!|(?:"[^"]*"|'[^']*'|\S)+""")
_WORD = re.compile(r"[^\W_]+")


def is_address(text: str) -> bool:
    return bool(_START.match(text))


def shown(text: str) -> str:
    """An address or a GStreamer pipeline, with *** for all that is not harmless. A file's name stays as it is."""
    if text.lstrip().lower().startswith("gst:") or " ! " in text:
        return _shown_pipeline(text)
    start = _START.match(text)
    if not start:
        return text
    login, at, rest = text[start.end() :].strip().rpartition("@")
    place, question, query = rest.partition("?")
    host, *segments = place.split("/")
    if re.search("[/?#]", login) or not _HOST.fullmatch(host):  # where the secret ends cannot be told
        return start[0] + HIDDEN
    path = "".join(f"/{_if_plain(_PLAIN_SEGMENT, segment)}" for segment in segments)
    settings = "&".join(_if_plain(_PLAIN_SETTING, setting) for setting in query.split("&") if setting)
    hidden_login = f"{HIDDEN}@" if at else ""
    return start[0] + hidden_login + host + path + question + settings


def _if_plain(pattern: re.Pattern[str], part: str) -> str:
    return part if pattern.fullmatch(part) else HIDDEN


def _shown_pipeline(text: str) -> str:
    """Its elements and caps, the files that it reads, and plain settings."""
    words = []
    starts_an_element = True
    for word in _PIPELINE_WORD.findall(text):
        name, equals, value = word.partition("=")
        is_element = starts_an_element and re.fullmatch(r"(?:gst:/*)?[\w.-]*", word, re.I)
        is_harmless_setting = _CAPS.fullmatch(word) or _PLAIN_SETTING.fullmatch(word.rstrip(","))
        if word == "!" or is_element or is_harmless_setting:
            words.append(word)
        elif equals and name in ("location", "uri"):
            words.append(name + equals + shown(value.strip("\"'")))
        else:
            words.append(HIDDEN)
        starts_an_element = word == "!" or word.lower() == "gst:"
    return " ".join(words)


def scrubbed(message: str) -> str:
    """A sentence, with every address in it as `shown` gives it."""
    return _IN_A_SENTENCE.sub(lambda address: shown(address[0]), message)


def without_secrets_of(address: str, message: str) -> str:
    """For a library's message, which may quote any piece of the address that it was given."""
    all_words = set(_WORD.findall(f"{address} {unquote(address)}"))
    secrets = all_words - set(_WORD.findall(shown(address)))
    return _WORD.sub(lambda word: HIDDEN if word[0] in secrets else word[0], scrubbed(message))
