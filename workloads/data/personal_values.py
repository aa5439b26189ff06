"""Text whose format shows that it identifies a person, whatever its column is called."""

from typing import Literal

import polars as pl

ValueFormat = Literal["contact", "name", "code", "date", "capitalized"]
"""`code` is a UUID or a long hexadecimal string. `capitalized` may be a name or a category."""

_EMAIL = r"[^\s@]@[^\s@]+\.\p{L}{2}"
# Also national identity numbers such as 123-45-6789.
_PHONE = (
    r"^(\+\d|0\d|\(\d+\) ?\d)[\d ().\-/]{6,}$"
    r"|^(\d{1,4}[ .\-]){2,}\d{4}( ?(x|ext\.?) ?\d+)?$|^\d{3}-\d{4}$"
)
_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\p{L}{3,9})[-/. ](\d\d|\d{4}))([ T].*)?$"
_CODE = r"^(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12,}$"
_CAPITALIZED = r"^\p{Lu}[\p{L}'.\-]*,?( \p{Ll}{2,3})*( \p{Lu}[\p{L}'.\-]*){1,3}$"
_PLACE_PREFIXES = ["st", "saint", "san", "santa", "santo", "sankt", "sao", "port", "fort"]
_MAX_NAME_WORD_COUNT = 4
# A list of given names covers only a part of any population.
_MIN_NAME_FRACTION = 1 / 3
# Frequent in several languages, without accents. Names that are also common words are omitted.
_GIVEN_NAME_TEXT = """
    aaron abdul adam adriana agnieszka ahmad ahmed aisha akira alan albert alberto alejandro alex
    alexander alexandra ali alice alicia amanda amelia amina amir amit amy ana anders andre andrea
    andreas andrew andrzej angela anil anja ann anna anne anthony antonio arjun arthur ashley ayse
    barbara ben benjamin beth betty bob brenda brian bruno camille carl carla carlos carmen carol
    caroline catherine charles chiara chloe chris christina christine christopher claire clara
    claudia cynthia dan daniel daniela dave david deborah deepak dennis diana diane diego dieter
    dmitri donald donna dorothy edward elena elizabeth ella emily emma eric erik erin ethan eva
    fatima fatma felix fernando fiona francesca francesco francisco francois fred gabriel gary
    george giovanni giulia giuseppe gregory greta hannah hans haruto hassan heidi helen helga henry
    hiroshi hugo hussein ian ibrahim igor ines ingrid irene irina isabel isabella ivan jacob
    jacques james jane janet jason javier jean jeffrey jennifer jessica jim joao joe johann
    johannes john jonas jonathan jorge jose joseph joshua juan judy julia julie jurgen karen karin
    karl katarzyna kate katherine kenji kenneth kevin kimberly klaus kofi kwame lars laura lena
    liam linda lisa luca lucas lucia lucy luis lukas manuel marco margaret maria marie mario marta
    martha martin mary maryam matteo matthew mehmet mei melissa mia michael michel michelle miguel
    mike mohamed mohammed monica monika muhammad mustafa nadia nancy natalia nicholas nicolas
    nicole nina noah nora olga oliver olivia omar oscar pablo patricia patrick paul paula pedro
    peter petra philip pierre piotr priya rachel rahul raj ravi rebecca richard robert roberto
    ronald ruth ryan sabine sam samuel sandra sanjay sara sarah scott sergei sharon simon sofia
    sophia sophie stefan stephanie stephen steve steven sunita susan sven svetlana tatiana teresa
    thomas tim timothy tom tomasz ursula victor vladimir walter wei wendy william wolfgang yuki
    yusuf zainab zoe
"""
_GIVEN_NAMES = _GIVEN_NAME_TEXT.split()


def match_contacts(values: pl.Series) -> pl.Series:
    """Return which of the strings `values` are e-mail addresses or phone numbers."""
    is_phone = values.str.contains(_PHONE) & ~values.str.contains(_DATE)
    return values.str.contains(_EMAIL) | is_phone


def match_full_names(values: pl.Series) -> pl.Series:
    """Return which of the strings `values` are capitalized like a full name."""
    return values.str.contains(_CAPITALIZED)


def detect_format(values: pl.Series) -> ValueFormat | None:
    """Return the format of most of `values`, which are stripped strings without nulls."""

    def is_majority(mask: pl.Series) -> bool:
        return 2 * mask.sum() > len(values)

    if is_majority(match_contacts(values)):
        return "contact"
    if is_majority(values.str.contains(_CODE)):
        return "code"
    if is_majority(values.str.contains(_DATE)):
        return "date"
    plain = values.str.normalize("NFKD").str.replace_all(r"\p{M}", "").str.to_lowercase()
    words = plain.str.extract_all(r"\p{L}+")
    is_name = (
        words.list.eval(pl.element().is_in(_GIVEN_NAMES)).list.any()
        & ~words.list.eval(pl.element().is_in(_PLACE_PREFIXES)).list.any()
        & (words.list.len() <= _MAX_NAME_WORD_COUNT)
    )
    if is_name.sum() > _MIN_NAME_FRACTION * len(values):
        return "name"
    if match_full_names(values).sum() > 0.9 * len(values):
        # `X Hospital` and `Clinic Y` share a word, and most people's names don't.
        word_counts = words.explode().unique_counts().to_numpy()
        if 2 * word_counts.max() <= len(values):
            return "capitalized"
    return None
