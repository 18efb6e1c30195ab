"""The ways to write one value, brought to one spelling in LaTeX: Unicode, a calculator's, digits, matrices."""

import re
from collections.abc import Callable

type Rewrites = list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]]

_SYMBOLS = str.maketrans(
    {"−": "-", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge "}
    | {"±": r"\pm ", "~": " ", "$": "", "€": "", "£": "", "°": r"^\circ ", "÷": r"\div ", "≠": r"\ne "}
    | {"\N{EN DASH}": "-", "`": "", "…": r"\ldots ", "⟨": "(", "⟩": ")", "∈": r"\in ", "⋅": r"\cdot "}
    | {"\f": r"\f", "\b": r"\b", "\N{UNION}": r"\cup "}  # A form feed before "rac" can only have been \frac.
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{PRIME}": "'", "\N{FRACTION SLASH}": "/", "θ": r"\theta "}
    | {
        symbol: rf"\frac{{{top}}}{{{bottom}}}"
        for symbol, top, bottom in zip("½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞", "112131234151357", "233445555668888", strict=True)
    }
    | {chr(0xFEE0 + code): chr(code) for code in range(0x21, 0x7F)}  # The full-width forms of ASCII.
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_LOWERED = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")


def _compiled(*rewrites: tuple[str, str | Callable[[re.Match[str]], str]]) -> Rewrites:
    return [(re.compile(pattern), replacement) for pattern, replacement in rewrites]


def _script(mark: str, digits: str) -> str:
    return mark + (digits if len(digits) == 1 else f"{{{digits}}}")


def _matrix(rows: list[list[str]]) -> str:
    return r"\begin{pmatrix}" + r" \\ ".join(" & ".join(row) for row in rows) + r"\end{pmatrix}"


def _from_lists(found: re.Match[str]) -> str:
    return _matrix([row.split(",") for row in re.findall(r"\[([^\[\]]*)\]", found["rows"])])


def _from_semicolons(found: re.Match[str]) -> str:
    rows = [row.split("," if "," in row else None) for row in found[1].split(";")]
    is_interval = (len(rows) == 2 and len(rows[0]) == 1) or re.search(r" [-+*/] |\\", found[1])
    return found[0] if is_interval or len(set(map(len, rows))) > 1 else _matrix(rows)


def _digits(found: re.Match[str]) -> str:
    return re.sub(r"\D", "", found[0])


_TYPESETTING = _compiled(
    (r"\t(?=ext\{|imes|heta)", r"\\t"),
    (r"\\\\(?=[a-z]{2})(?!.*\\end)", r"\\"),
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: _script("^", found[0].translate(_RAISED))),
    (r"[₀-₉]+", lambda found: _script("_", found[0].translate(_LOWERED))),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(\\\\)(?:\[\d+(?:pt|mm|ex|em)\])?|\\[,;:! ]|\\(?:q?quad|thinspace)(?![A-Za-z])", r"\1 "),
    (r"(?<!\\)\\[()\[\]]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![A-Za-z])\.?|\*\*$|^\*\*", ""),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\frac ?(\{\d+\}) ?(\d)", r"\\frac\1{\2}"),
    (r"\\varnothing|∅|\\\{ ?\\\}", r"\\emptyset"),
    (r"\.{3,}|\\(?:[lc]dots|dots[bcm]?)(?![A-Za-z])", r"\\ldots "),
    (r"\\(?:text(?:bf|it|rm|normal)|mbox)(?![A-Za-z]) ?", r"\\text"),
    (r"\\(?:mathbf|boldsymbol|boxed) ?\{([^{}]*)\}", r"\1"),
    (r"\\(?:mathbf|boldsymbol|bm|underline) ?(?=\{)|\\(?:text)?color ?\{\w+\}", ""),
    (r"\\(?:[Ll]arge|LARGE|[Hh]uge|bf)(?![A-Za-z])", ""),
    (r"\\mathrm ?", r"\\text"),
    (r"\\text\{ ?([eiknxyz]) ?\}", r" \1"),  # These letters are no units.
    (r"\\text\{ ?(sin|cos|tan|cot|sec|csc|log|ln|exp) ?\}", r"\\\1 "),
    (r"\\text\{ ?(and|or|,) ?\}", r" \1 "),
    (r"^ ?\\text\{([^{}]*)\}[ .]*$", r"\1"),
    (r"\s+", " "),
)
_MATRICES = _compiled(
    (r"\\begin\{[bB]matrix\}(.*?)\\end\{[bB]matrix\}", r"\\begin{pmatrix}\1\\end{pmatrix}"),
    (
        r"[(\[] ?\\begin\{(?:array\} ?\{[lcr ]+|(?:small)?matrix)\}(.*?)\\end\{\w+\} ?[)\]]",
        r"\\begin{pmatrix}\1\\end{pmatrix}",
    ),
    (r"(?:\\\\ ?)+(?=\\end\{pmatrix)", ""),
    (
        r"(?P<call>(?:Matrix|(?:np\.)?array)\()?\[ ?(?P<rows>(?:\[[^\[\]]+\],? ?)+)\](?(call)\))",
        _from_lists,
    ),
    (r"Matrix\(\[([^\[\]]+)\]\)", lambda found: _matrix([[cell] for cell in found[1].split(",")])),
    (r"^ ?\[([^\[\]]+)\] ?$", lambda found: _from_semicolons(found) if ";" in found[1] else found[0]),
    (r"\\langle(.*?)\\rangle|^<([^<>]+,[^<>]+)>$", r"(\1\2)"),
    (
        r"^ ?[(\[]([^\[\]()]+,[^\[\]()]+)[)\]] ?\^ ?\{?(?:T|\\top|\\text\{T\})\}? ?$",
        lambda found: _matrix([[cell] for cell in found[1].split(",")]),
    ),
)
# Commas stay, because only the other side can tell whether 100,200 is a list.
_GROUPED_DIGITS = _compiled(
    (r"(?<![\w.^])(?<![_^]\{)[1-9]\d{0,2}(?:([ '_])\d{3})(?:\1\d{3})*(?![\d/])", _digits),
    (r"(?<![\w.])[1-9]\d{0,2}(?:\.\d{3}){2,}(?!\d)", _digits),
    (r"^ ?(\d{1,3})\.(\d{3}),(\d\d?) ?$", r"\1\2.\3"),
    (r"(?<=\.)\d{3}(?: \d{3})* \d{1,3}(?![\d/])", _digits),
)
_NAMED = "(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|ln|log"
_CALCULATOR = _compiled(
    (r"(?<![A-Za-z])(?:math|np|sympy)\.(?=[a-z])", ""),
    (r"(?<![\\A-Za-z])[Pp]i(?![A-Za-z])", r"\\pi "),
    (r"(?<![\\A-Za-z])(?:oo|[Ii]nf(?:inity)?)(?![A-Za-z]| [a-z]{3})", r"\\infty "),
    (r"(?<=[\w)}]) ?\*\* ?(?=[\w(\\-])", "^"),
    (r"\^ ?(-\d+(?:\.\d+)?|\d+\.\d+|-[a-z])", r"^{\1}"),
    (r"(?<=\*)I\b|\bI(?=\*)|(?<=\d)I\b|(?<=\d [-+] )I\b", "i"),
    (r"(?<![A-Za-z\\])E(?=\^)", "e"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r" \\cup "),
    (r">=", r"\\ge "),
    (r"<=", r"\\le "),
    (r" != ?|(?<=[a-z])!=(?=-?\d)", r" \\ne "),
    (r"\\not ?=", r"\\ne "),
    (r"(?<![\w}])(\d+|[a-z])\^(\d+\^\d+)", r"\1^{\2}"),
    (r"\+/-", r"\\pm "),
    (r"(?:√|(?<![\\A-Za-z])sqrt) ?(\d+(?:\.\d+)?|[a-z](?![a-z]))", r"\\sqrt{\1}"),
    (r"∛ ?(\d+|[a-z])", r"\\sqrt[3]{\1}"),
    (r"√|(?<![\\A-Za-z])sqrt(?=\{)", r"\\sqrt"),
    (r"(?<![\\A-Za-z])a(?=(?:sin|cos|tan)\()", "arc"),
    (r"(?<![\\A-Za-z])log(\d+)\(", r"\\log_{\1}("),
    (r"(?<![\\A-Za-z])log\(([^(),]+), ?(\d+)\)", r"\\log_{\2}(\1)"),
    (r"(?<![\\A-Za-z])C\((?=\d+, ?\d+\))", "binomial("),
)
_BARE_FUNCTION = re.compile(rf"(?<![\\A-Za-z])(?<!\\text\{{)(?<!\d )(?:{_NAMED})(?=[_^]| [a-z\d\\](?![a-z]))")
_CALLS = {
    "sqrt": r"\sqrt{#}",
    r"\sqrt": r"\sqrt{#}",
    "cbrt": r"\sqrt[3]{#}",
    "abs": "|#|",
    "exp": "e^{#}",
    "floor": r"\lfloor #\rfloor ",
    "ceil": r"\lceil #\rceil ",
    "factorial": "(#)!",
    "binomial": r"\binom{#}{#}",
    "comb": r"\binom{#}{#}",
    "pow": "(#)^{#}",
    "rational": r"\frac{#}{#}",
    "^": "^{#}",
}
"""Each # stands for one argument."""
_PARENTHESIS = re.compile(r"(?:(\\?[A-Za-z]+|\^) ?)?\(|\)")


def respell(text: str) -> str:
    """Spell an answer in one way. The caller bounds the length, as some of the patterns take quadratic time."""
    text = text.replace("\\$", "").translate(_SYMBOLS)
    for pattern, replacement in (*_TYPESETTING, *_MATRICES, *_GROUPED_DIGITS, *_CALCULATOR):
        text = pattern.sub(replacement, text)
    return re.sub(" +", " ", _BARE_FUNCTION.sub(r"\\\g<0>", _with_calls(text)))


def _with_calls(text: str) -> str:
    """Write sqrt(2) and the like in LaTeX. A stack pairs the parentheses, so no depth is too great."""
    written, position = "", 0
    opened: list[tuple[str, int, int]] = []
    for token in _PARENTHESIS.finditer(text):
        written += text[position : token.end()]
        position = token.end()
        if token[0] != ")":
            opened.append((token[1] or "", len(written) - len(token[0]), len(written)))
        elif opened:
            name, start, inside = opened.pop()
            if call := _call(name, written[inside:-1], raised=text.startswith("^", position)):
                written = written[:start] + call
    return written + text[position:]


def _call(name: str, inside: str, *, raised: bool) -> str | None:
    if re.fullmatch(_NAMED, name):
        call = rf"\{name}({inside})"
    else:
        first, *pieces = _CALLS.get(name.lower(), "").split("#")
        if len(arguments := inside.split(",")) != len(pieces):
            return None
        call = first + "".join(argument + piece for argument, piece in zip(arguments, pieces, strict=True))
    # To a calculator sin(x)^2 is the square of the sine, and 2^(3)^2 is 2^(3^2).
    if raised and name == "^":
        return None
    return f"({call})" if raised else call
