"""The template language against Jinja2 as transformers sets it up. What one refuses, the other must too."""

import itertools

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import quern as library

MESSAGES = [{"role": "user", "content": "Hi"}]
VARIABLES = {
    "s": " Ünï cödé, it's\ta ß😀 ",
    "xs": [3, 1, 2, 1],
    "d": {"b": 1, "A": [1.0, None, True], "items": "x", "q": "'\"\\\x01\x7f\u2028\U0001f600\xa0"},
    "wide": {f"k{i}": i for i in range(20, 0, -1)},
    "people": [{"name": "b", "age": 2, "pet": {"kind": "cat"}}, {"name": "A", "age": 1}, {"name": "c", "age": 2}],
    "numbers": [0.1, 1e16, 1e15, 1e-5, -0.0, 2**63, -(2**70), 123456789.125],
}
OPERANDS = ["nothing", "none", "true", "0", "-7", "2", "2.5", "''", "'ab'", "[]", "[2, 'ab']", "(2,)", "{'ab': 2}"]

EXPRESSIONS = r"""
1 + 2 * 3 ** 2 ~ '' if false else 2 ** 3 ** 2, -2 ** 2, -xs[0]|abs, 7 // 2 * 2 + 7 % 2, 'a' ~ 1 * 2, +1, 1_000, 1e3
1 < 2 < 3, 1 < 3 < 2, not 1 in xs, 5 not in xs, not 0 == 1, 0 or '' or 'x', 1 and [] and 2, 1 if 0 else 2 if 0 else 3
[1 if false], (), (1,), [1, 2,], {'a': {'b': 1},}, {1: 2, 1.0: 3, none: 4}, 'a' "b", xs.0, [[1, 2]].0.1
'\n\t\\\'\"\x41\u00e9\U0001F600\101\0', "}} %} {#"
d['items'], d.items()|list, d.keys()|list, d.values()|list, d.get('no'), d.get('no', 1), d.get('b'), wide.k1, wide.k20
s, d, numbers, [nothing], {}['items'] is defined, d.pop is defined, xs.append is defined, s.no is defined
s[1], s[-2], s[99], s[1:4], s[::-1], s[-3:], s[:-30], s[5:1:-2], s[::3], s|length, s|first, s|last, s|list, s|reverse
xs[1:], xs[:-1], xs[::-1][1:][::2], xs[9:], xs[-9:2], xs[-1], xs[4], xs[-5], xs[none:2], xs[3:0:-1]
none.a, none[0], xs.a, 1.a
range(3)|list, range(1, 9, 3)|list, range(5, -1, -2)|list, range(2, 1)|list, range(9)[2::3]|list, range(4)|length
s.strip(), s.lstrip(' Ü'), s.rstrip('😀 '), '\u3000\x1ca\x85'|trim, 'xax'|trim('x'), ' '.strip(), 5|trim
s.split(), s.split(' '), s.split(none, 1), s.split(' ', 2), ''.split(','), ''.split(), 'a,,b'.split(sep=',', maxsplit=1)
s.rsplit(' ', 2), 'aaa'.rsplit('aa'), s.rsplit(), s.partition(', '), s.partition('?'), 'a\r\nb\n\x0bc\n'.splitlines()
s.upper(), s.lower(), s.title(), s[:-3]|title, 'éA b'.capitalize(), s|capitalize, 'ΑΣ İ'|lower
none|upper, 'a-b(c'|title
s.find('c'), s.find('?'), s.rfind(' '), s.find(' ', 1), s.find(' ', -3), s.index('ß'), s.count(' ')
xs.index(1), xs.count(1)
s.startswith(' Ü'), s.startswith(('a', ' ')), s.endswith('x'), s.startswith('ï', 3)
s.removeprefix(' '), s.removesuffix('x')
s.replace(' ', '__'), s.replace(' ', '', 2), 'aé'.replace('', '-'), ''.replace('', 'x')
121|replace(1, 'x'), 'aaa'|replace('a', 'b', 1)
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'a1'.islower()
'A b'.isupper(), 'AB' is upper
'{} {{{}}} {x}'.format(1, 'a', x=[2]), '{1}{0}'.format('a', 'b'), '%s=%d%% %r' % ('a', 1, 'b')
'%s' % xs, '%s-%s'|format(1, 2)
d|tojson, d|tojson(indent=2), d|tojson(true), d|tojson(sort_keys=true, separators=(',', ':')), numbers|tojson
[[], {}, (1,)]|tojson(indent=0), {1: 2, none: true}|tojson, [1]|tojson(indent='\t'), '\b\f'|tojson, wide|tojson
d|dictsort, d|dictsort(true), wide|dictsort(by='value', reverse=true), d|items|list, nothing|items|list
xs|sort, xs|sort(reverse=true), people|sort(attribute='name'), people|sort(true, attribute='age')
['b', 'A', 'a']|unique|list
xs|min, xs|max, people|max(attribute='age'), []|min, xs|sum, people|sum(attribute='age', start=1), xs|reverse|list
people|map(attribute='pet.kind', default='-')|list, xs|map('string')|join('+')
people|join(', ', 'name'), '-'.join('ab')
people|selectattr('pet')|list, people|rejectattr('age', 'equalto', 2)|list, xs|select('odd')|list
xs|reject('in', [1])|list
xs|select('>', 1)|first, [0, 1]|select|list, none|selectattr('a')|list, 'yes' if []|select, xs|select is sequence
nothing|default, nothing|d(1), none|default(1), ''|default(1, true), nothing|default(default_value=2)
'12'|int, ' -1.9 '|int, 'x'|int(5), 'ff'|int(base=16), '1e3'|float, 'x'|float, 2.5|round
2.675|round(2), 2.1|round(0, 'ceil')
'a\n\nb\n'|indent, 'a\nb'|indent(2, true), 'a\n\nb'|indent('>', blank=true)
['<a & "b">'|e, '<'|safe|e, '<' + '>'|safe + "'", '<' ~ '>'|safe]|join(' ')
4 is divisibleby 2, 4 is divisibleby(3), 1 is not even, 1 is in xs, none is sameas none, 1 is ge 1 and 2, 1 is ne 1 or 3
dict(a=1), dict({'a': 1}, b=2), dict([('a', 1)]), namespace(a=1).a, strftime_now('%Y')|length
""".strip().splitlines()

TEMPLATES = [
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.length }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ loop.first, loop.last, loop.previtem, loop.nextitem, loop.cycle(1, 2) }}{% endfor %}",
    "{% for x in xs if x > 5 %}a{% else %}b{% endfor %}{% for k in d %}{{ k }}{% endfor %}{% for c in 'é😀' %}"
    "{{ c }},{% endfor %}",
    "{% for x in xs %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% set a, b = 1, 2 %}{{ a + b }}",
    "{% set v = 0 %}{% for x in xs %}{{ v }}{% set v = x %}{{ v }}{% endfor %}{{ v }}{{ x }}{% if 1 %}"
    "{% set v = 9 %}{% endif %}{{ v }}",
    "{% for x in xs %}{% for y in 'ab' %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set n = namespace(sum=0) %}{% for x in xs if n.sum < 4 %}{% set n.sum = n.sum + x %}{% endfor %}{{ n.sum }}",
    "{% set n = namespace(c=0) %}{% for x in xs %}{% if n.c < 3 %}{% set n.c = n.c + 1 %}{% endif %}"
    "{% endfor %}{{ n.c }}",
    "{% for x in xs %}a{% endfor %}{% for x in xs %}{% for y in 'a' %}{% if x == 2 %}b{% endif %}{% endfor %}"
    "{% endfor %}",
    "{% macro m(a, b=a ~ '!') %}{{ a, b, v, x }}{% set v = 2 %}{% endmacro %}{% set v = 1 %}"
    "{% for x in 'a' %}{{ m(1) }}{{ m(b=2, a=3)|length }}{{ m() }}{{ m(1, nothing) }}{% endfor %}{{ v }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(30) }}",
    "{% set a %} x{{ 1 }} {% endset %}{% set b | trim | upper %} y {% endset %}"
    "{{ a, b }}{% filter upper %}z{% endfilter %}",
    "{% with a = 1, xs = xs[0] %}{{ a + xs }}{% endwith %}{{ a }}{% generation %}"
    "{% set a = 2 %}g{% endgeneration %}{{ a }}",
    "{% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw %}{ {} }",
    "a\r\nb\rc{{ 'd\r\ne' }}\n\n",
]
REFUSED_EXPRESSIONS = ["xs[::0]", "nothing.a", "nothing[0]", "nothing()", "xs.append(1)", "range(100001)"]
REFUSED_EXPRESSIONS += [
    "s.split('')",
    "s.index('?')",
    "'%s %s' % 1",
    "xs|select|length",
    "raise_exception('No')",
    "1|unheard_of",
]
REFUSED_TEMPLATES = [
    *["{% for a, b in [[1]] %}{% endfor %}", "{% for x in none %}{% endfor %}"],
    *["{% set d.a = 1 %}", "{% macro m() %}{% endmacro %}{{ m(1) }}"],
    *[
        "{% if %}",
        "{% if 1 %}",
        "{% endif %}",
        "{{ 1 ",
        "{{ 'a }}",
        "{# a",
        "{{ (1 }}",
        "{{ 1 2 }}",
        "{% break %}",
        "{{ a. }}",
    ],
]


def printing(expressions):
    return [f"{{{{ {expression} }}}}" for expression in expressions]


def assert_same(model, source):
    """Gives the text, or None if both refuse."""
    try:
        expected = render_jinja_template([MESSAGES], chat_template=source, **VARIABLES)[0][0]
    except Exception:
        expected = None
    try:
        assert library.ChatTemplate(model, source).render(MESSAGES, variables=VARIABLES).text == expected, source
    except library.Error as error:
        assert expected is None, (source, error)
    return expected


@pytest.mark.parametrize("source", printing(EXPRESSIONS) + TEMPLATES)
def test_same_text(model, source):
    assert assert_same(model, source) is not None


@pytest.mark.parametrize("source", printing(REFUSED_EXPRESSIONS) + REFUSED_TEMPLATES)
def test_both_refuse(model, source):
    assert assert_same(model, source) is None


@pytest.mark.parametrize("operator", ["+", "-", "*", "/", "//", "~", "==", "!=", "<", ">=", "in", "and", "or"])
def test_operators_on_every_pair_of_kinds(model, operator):
    for left, right in itertools.product(OPERANDS, repeat=2):
        if (operator, right) != ("in", "{'ab': 2}") or left[0] not in "[{":  # Python can't hash those
            assert_same(model, f"{{% set a, b = {left}, {right} %}}{{{{ a {operator} b }}}}")


def test_tests_and_filters_on_every_kind(model):
    tests = "boolean callable defined false float integer iterable mapping none number sequence string true undefined"
    filters = "first float int join last length list lower string tojson trim"
    endings = [f" is {name}" for name in tests.split()] + [f"|{name}" for name in filters.split()]
    for operand, ending in itertools.product(OPERANDS, endings):
        assert_same(model, f"{{% set a = {operand} %}}{{{{ a{ending} }}}}")


def test_white_space_around_tags(model):
    tags = ["{%A set v = 1 B%}", "{#A c B#}", "{{A 1 B}}"]
    for tag, before, a, b in itertools.product(tags, ["", " \t", "x ", "x\n  "], ["", "-", "+"], ["", "-", "+"]):
        whole = tag.replace("A", a).replace("B", b)
        assert_same(model, f"{before}{whole}\n {whole} {whole}\n\ny\n")
