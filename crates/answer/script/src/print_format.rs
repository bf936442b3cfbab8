//! The tables of flags and symbols in a tracepoint's `print fmt`.
//!
//! perf reports what it finds in the order of the text, so a scan of the tokens is enough; only
//! the constants in the tables have to be evaluated.

/// Brackets nested deeper than this make a constant unknown.
const MAX_NESTING: usize = 64;

/// What perf makes of a negative constant, and of a name other than a soft interrupt's.
const UNKNOWN: i64 = 0;
const SOFT_INTERRUPTS: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];

/// By rising precedence.
const OPERATORS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableKind {
    Flags,
    Symbols,
}

/// One call of a `define_*` handler.
#[derive(Debug, PartialEq, Eq)]
pub enum Definition<'a> {
    Field { kind: TableKind, field: &'a str, delimiter: &'a str },
    Value { kind: TableKind, field: &'a str, value: i64, text: String },
}

/// A string keeps its quotes.
type Token<'a> = &'a str;

pub fn definitions(format: &str) -> Vec<Definition<'_>> {
    let tokens = tokens(format.split_once("print fmt:").map_or("", |parts| parts.1));
    let mut scan = Scan { field: "", found: Vec::new() };
    for argument in arguments(&tokens).skip(1) {
        // perf stops at a call that it cannot look into.
        if scan.expression(argument, 0).is_none() {
            break;
        }
    }
    scan.found
}

struct Scan<'a> {
    /// The field that was named last.
    field: &'a str,
    found: Vec<Definition<'a>>,
}

impl<'a> Scan<'a> {
    fn expression(&mut self, mut tokens: &[Token<'a>], nesting: usize) -> Option<()> {
        while let [first, rest @ ..] = tokens {
            tokens = match rest {
                ["->", field, rest @ ..] if *first == "REC" => {
                    self.field = field;
                    rest
                }
                ["(", ..] if is_word(first) => {
                    let (inside, rest) = bracketed(rest).filter(|_| nesting < MAX_NESTING)?;
                    let is_whole = tokens.len() == inside.len() + 3;
                    if self.call(first, inside, nesting + 1)? && is_whole {
                        return None;
                    }
                    rest
                }
                _ if is_word(first) || is_string(first) => {
                    let (field, text) = (self.field, unquoted(first).into());
                    self.found.push(Definition::Value {
                        kind: TableKind::Flags,
                        field,
                        value: 0,
                        text,
                    });
                    rest
                }
                _ => cast(tokens).map_or(rest, |cast| cast.1),
            };
        }
        Some(())
    }

    /// Gives nothing for an unknown function, and `true` for one whose arguments perf skips.
    fn call(&mut self, function: &str, inside: &[Token<'a>], nesting: usize) -> Option<bool> {
        let mut arguments = arguments(inside);
        let kind = match function.trim_end_matches("_u64") {
            "__print_flags" => TableKind::Flags,
            "__print_symbolic" => TableKind::Symbols,
            "__get_str" | "__get_rel_str" => return Some(false),
            "__print_hex" | "__print_hex_str" | "__print_array" | "__builtin_expect" => {
                arguments.for_each(|argument| _ = self.expression(argument, nesting));
                return Some(false);
            }
            name => return name.starts_with("__get_").then_some(true),
        };
        self.expression(arguments.next()?, nesting)?;
        let delimiter =
            if kind == TableKind::Flags { unquoted(arguments.next()?.first()?) } else { "" };
        let field = self.field;
        self.found.push(Definition::Field { kind, field, delimiter });
        for entry in arguments {
            let ["{", entry @ .., "}"] = entry else { continue };
            let mut parts = self::arguments(entry);
            let (value, text) = (table_value(parts.next()?), parts.next()?);
            let text = match constant(text) {
                Some(number) => number.to_string(),
                None => text.iter().map(|token| unquoted(token)).collect(),
            };
            self.found.push(Definition::Value { kind, field, value, text });
        }
        Some(false)
    }
}

fn table_value(tokens: &[Token]) -> i64 {
    match (tokens, constant(tokens)) {
        ([_], Some(number)) => number,
        (_, Some(number)) => number.max(UNKNOWN),
        (["HRTIMER_RESTART"], _) => 1,
        ([name], None) => {
            let position = |name| SOFT_INTERRUPTS.iter().position(|&known| known == name);
            name.strip_suffix("_SOFTIRQ").and_then(position).map_or(UNKNOWN, |number| number as i64)
        }
        _ => UNKNOWN,
    }
}

fn constant(mut tokens: &[Token]) -> Option<i64> {
    binary(&mut tokens, 0, 0).filter(|_| tokens.is_empty())
}

fn binary(tokens: &mut &[Token], level: usize, nesting: usize) -> Option<i64> {
    let Some(operators) = OPERATORS.get(level) else { return unary(tokens, nesting) };
    let mut left = binary(tokens, level + 1, nesting)?;
    while let Some(operator) = tokens.first().filter(|token| operators.contains(token)).copied() {
        *tokens = &tokens[1..];
        let right = binary(tokens, level + 1, nesting)?;
        left = match operator {
            "||" => (left != 0 || right != 0).into(),
            "&&" => (left != 0 && right != 0).into(),
            "|" => left | right,
            "^" => left ^ right,
            "&" => left & right,
            "==" => (left == right).into(),
            "!=" => (left != right).into(),
            "<" => (left < right).into(),
            ">" => (left > right).into(),
            "<=" => (left <= right).into(),
            ">=" => (left >= right).into(),
            "<<" => left.wrapping_shl(right as u32),
            ">>" => left.wrapping_shr(right as u32),
            "+" => left.wrapping_add(right),
            "-" => left.wrapping_sub(right),
            "*" => left.wrapping_mul(right),
            "/" => left.checked_div(right)?,
            _ => left.checked_rem(right)?,
        };
    }
    Some(left)
}

fn unary(tokens: &mut &[Token], nesting: usize) -> Option<i64> {
    let nesting = Some(nesting + 1).filter(|&nesting| nesting < MAX_NESTING)?;
    if let Some((_, rest)) = cast(tokens) {
        *tokens = rest;
        return unary(tokens, nesting);
    }
    match *tokens.split_off_first()? {
        "(" => binary(tokens, 0, nesting).filter(|_| tokens.split_off_first() == Some(&")")),
        "-" => Some(unary(tokens, nesting)?.wrapping_neg()),
        "~" => Some(!unary(tokens, nesting)?),
        "!" => Some((unary(tokens, nesting)? == 0).into()),
        number => {
            let digits = number.trim_end_matches(['u', 'U', 'l', 'L']);
            let (digits, radix) = match digits.as_bytes() {
                [b'0', b'x' | b'X', ..] => (&digits[2..], 16),
                [b'0', ..] => (digits, 8),
                _ => (digits, 10),
            };
            u64::from_str_radix(digits, radix).ok().map(|number| number as i64)
        }
    }
}

/// Splits off a leading `(type)`, which is told from a bracketed name by what follows it.
fn cast<'t, 'a>(tokens: &'t [Token<'a>]) -> Option<(&'t [Token<'a>], &'t [Token<'a>])> {
    let ["(", after @ ..] = tokens else { return None };
    let is_type_part = |token: &&Token| {
        **token == "*" || token.starts_with(|it: char| it.is_alphabetic() || it == '_')
    };
    let (name, rest) = after.split_at(after.iter().take_while(is_type_part).count());
    let [")", next, ..] = rest else { return None };
    let is_operand = is_word(next) || is_string(next) || matches!(*next, "(" | "~");
    (!name.is_empty() && is_operand).then(|| (name, &rest[1..]))
}

/// What lies between the bracket at the start and its partner, and what follows.
fn bracketed<'t, 'a>(tokens: &'t [Token<'a>]) -> Option<(&'t [Token<'a>], &'t [Token<'a>])> {
    let mut depth = 0;
    let end = tokens.iter().position(|token| {
        depth += depth_change(token);
        depth == 0
    })?;
    Some((&tokens[1..end], &tokens[end + 1..]))
}

fn arguments<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
    let mut depth = 0;
    tokens.split(move |token| {
        depth += depth_change(token);
        depth == 0 && *token == ","
    })
}

fn depth_change(token: &str) -> isize {
    isize::from(matches!(token, "(" | "{" | "[")) - isize::from(matches!(token, ")" | "}" | "]"))
}

fn is_word(token: &str) -> bool {
    token.starts_with(|letter: char| letter.is_alphanumeric() || letter == '_')
}

fn is_string(token: &str) -> bool {
    token.starts_with(['"', '\''])
}

fn unquoted(token: &str) -> &str {
    let inside = |quote| token.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(token)
}

fn tokens(mut text: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    while let Some(first) = {
        text = text.trim_start();
        text.chars().next()
    } {
        let len = if is_word(text) {
            text.find(|letter: char| !letter.is_alphanumeric() && letter != '_')
        } else if is_string(text) {
            let mut escaped = false;
            let closes = |letter| {
                !std::mem::replace(&mut escaped, false) && {
                    escaped = letter == '\\';
                    letter == first
                }
            };
            text[1..].find(closes).map(|end| end + 2)
        } else {
            let pairs = ["->", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||"];
            Some(if pairs.iter().any(|pair| text.starts_with(pair)) { 2 } else { first.len_utf8() })
        };
        let token;
        (token, text) = text.split_at(len.unwrap_or(text.len()));
        tokens.push(token);
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: &str = r#"print fmt: "a=%s, \"b\"=%s", __print_flags(REC->mode, "|",
        { (( unsigned long)((mode_t)0x10u | (1UL << 1))), "BOTH" }), REC->on ? __print_symbolic(REC->vec,
        { NET_RX_SOFTIRQ, "NET_RX" }, { -5, "NEGATIVE" }) : "none""#;

    #[test]
    fn tables_are_found_and_their_constants_evaluated() {
        let value = |kind, field, value, text: &str| Definition::Value {
            kind,
            field,
            value,
            text: text.into(),
        };
        assert_eq!(
            definitions(FORMAT),
            [
                Definition::Field { kind: TableKind::Flags, field: "mode", delimiter: "|" },
                value(TableKind::Flags, "mode", 18, "BOTH"),
                Definition::Field { kind: TableKind::Symbols, field: "vec", delimiter: "" },
                value(TableKind::Symbols, "vec", 3, "NET_RX"),
                value(TableKind::Symbols, "vec", 0, "NEGATIVE"),
                value(TableKind::Flags, "vec", 0, "none"),
            ]
        );
    }

    #[test]
    fn calls_that_nest_without_end_are_given_up() {
        let calls = "__print_hex(".repeat(5000) + "x" + &")".repeat(5000);
        assert_eq!(definitions(&format!("print fmt: \"\", {calls}")), []);
    }
}
