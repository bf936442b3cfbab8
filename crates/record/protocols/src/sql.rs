//! The shape of an SQL statement: its keywords, names and operators, with `?` for each value.
//!
//! The text may be cut anywhere, and how a server reads a backslash depends on its settings. So
//! wherever it is unsure whether a value has ended, the shape ends instead.

const LONGEST_SHAPE: usize = 1024;
const CUT: &str = " …";

/// In these, every value is a literal or a parameter.
const QUERY_VERBS: &str = "SELECT INSERT UPDATE DELETE WITH REPLACE MERGE VALUES CALL";
/// In these, a bare word can be a password or a generated name, so only the verb is kept.
const OTHER_VERBS: &str = "ALTER ANALYZE BEGIN CHECKPOINT CLOSE COMMIT COPY CREATE DEALLOCATE \
    DECLARE DESCRIBE DISCARD DO DROP END EXECUTE EXPLAIN FETCH GRANT LISTEN LOAD LOCK NOTIFY \
    PREPARE REFRESH REINDEX RELEASE RESET REVOKE ROLLBACK SAVEPOINT SET SHOW START TRUNCATE \
    UNLISTEN UNLOCK USE VACUUM";

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Postgres,
    MySql,
}

#[derive(PartialEq)]
enum Token<'a> {
    /// A keyword or a name, with its quotes.
    Word(&'a [u8]),
    Value,
    Symbol(u8),
    /// Or a comment.
    Space,
    /// What follows cannot be read safely.
    Unsure,
}

/// Appends the shape, and returns the statement's verb.
pub fn write_shape(text: &[u8], dialect: Dialect, shape: &mut String) -> &'static str {
    let tokens = || Tokens { rest: text, dialect };
    let first = tokens().find(|token| !matches!(token, Token::Space | Token::Symbol(b'(')));
    let verb_among = |verbs: &'static str| {
        let Some(Token::Word(word)) = first else { return None };
        verbs.split(' ').find(|verb| verb.as_bytes().eq_ignore_ascii_case(word))
    };
    let Some(verb) = verb_among(QUERY_VERBS) else {
        let verb = verb_among(OTHER_VERBS).unwrap_or("SQL");
        shape.push_str(verb);
        return verb;
    };
    let mut has_space = false;
    for token in tokens() {
        if token == Token::Space {
            has_space = !shape.is_empty();
            continue;
        }
        // A further statement may be of the other kind.
        if token == Token::Symbol(b';') {
            break;
        }
        if token == Token::Unsure || shape.len() >= LONGEST_SHAPE {
            shape.push_str(CUT);
            break;
        }
        if std::mem::take(&mut has_space) {
            shape.push(' ');
        }
        match token {
            Token::Word(word) => shape.push_str(&String::from_utf8_lossy(word)),
            Token::Symbol(symbol) => push_symbol(symbol, shape),
            _ => push_value(shape),
        }
    }
    verb
}

/// A list of values is one `?`, so that its length does not make another shape.
fn push_value(shape: &mut String) {
    let is_sign = |before: &str| before.trim_end().ends_with(['=', '(', '[', ',', '<', '>']);
    if shape.strip_suffix('-').is_some_and(is_sign) {
        shape.pop();
    }
    let listed = shape.trim_end().strip_suffix("?,").filter(|before| before.ends_with(['(', '[']));
    if let Some(before) = listed {
        shape.truncate(before.len());
    }
    shape.push('?');
}

/// So are several like rows.
fn push_symbol(symbol: u8, shape: &mut String) {
    shape.push(symbol.into());
    if symbol != b')' {
        return;
    }
    let Some((before, row)) = shape.rfind('(').map(|start| shape.split_at(start)) else { return };
    if let Some(earlier) = before.trim_end().strip_suffix(',').filter(|it| it.ends_with(row)) {
        shape.truncate(earlier.len());
    }
}

struct Tokens<'a> {
    rest: &'a [u8],
    dialect: Dialect,
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$' || !byte.is_ascii()
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let text = self.rest;
        let is_mysql = self.dialect == Dialect::MySql;
        let token = match *text {
            [] => return None,
            [byte, ..] if byte.is_ascii_whitespace() => {
                self.take_while(|byte| byte.is_ascii_whitespace());
                Some(Token::Space)
            }
            [b'-', b'-', ..] if !is_mysql => self.line_comment(b"\r\n"),
            [b'-', b'-', ..=b' ', ..] | [b'#', ..] if is_mysql => self.line_comment(b"\n"),
            [b'/', b'*', ..] => self.block_comment(),
            [b'\'', ..] => self.quoted().map(|_| Token::Value),
            [b'"', ..] if is_mysql => self.quoted().map(|_| Token::Value),
            [b'"', ..] => self.quoted().map(Token::Word),
            [b'`', ..] if is_mysql => self.quoted().map(Token::Word),
            [b'0'..=b'9', ..] | [b'.' | b'$', b'0'..=b'9', ..] => Some(self.number()),
            [b'$', ..] => self.dollar_quoted(),
            [byte, ..] if is_in_word(byte) => Some(self.word()),
            [byte, ..] if byte.is_ascii_graphic() && byte != b'\\' => {
                self.rest = &text[1..];
                Some(if byte == b'?' && is_mysql { Token::Value } else { Token::Symbol(byte) })
            }
            _ => None,
        };
        if token.is_none() {
            self.rest = &[];
        }
        Some(token.unwrap_or(Token::Unsure))
    }
}

impl<'a> Tokens<'a> {
    fn take_while(&mut self, is_wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        let length = self.rest.iter().take_while(|&&byte| is_wanted(byte)).count();
        self.rest.split_off(..length).unwrap_or_default()
    }

    fn word(&mut self) -> Token<'a> {
        let word = self.take_while(is_in_word);
        // As in `E'…'`, `x'…'` and `_binary'…'`.
        let is_prefix = self.rest.starts_with(b"'") && (word.len() == 1 || word[0] == b'_');
        if is_prefix {
            return Token::Space;
        }
        let is_value = word.eq_ignore_ascii_case(b"true") || word.eq_ignore_ascii_case(b"false");
        if is_value { Token::Value } else { Token::Word(word) }
    }

    fn number(&mut self) -> Token<'a> {
        // A `$` begins a parameter's number, but after a digit it would begin quoted text.
        self.rest = self.rest.strip_prefix(b"$").unwrap_or(self.rest);
        let digits = self.take_while(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
        if let ([.., b'e' | b'E'], [b'+' | b'-', b'0'..=b'9', ..]) = (digits, self.rest) {
            self.rest = &self.rest[1..];
            self.take_while(|byte| byte.is_ascii_digit());
        }
        Token::Value
    }

    fn line_comment(&mut self, ends: &[u8]) -> Option<Token<'a>> {
        self.take_while(|byte| !ends.contains(&byte));
        Some(Token::Space)
    }

    fn block_comment(&mut self) -> Option<Token<'a>> {
        let inside = &self.rest[2..];
        let (comment, rest) = inside.split_at(memchr::memmem::find(inside, b"*/")?);
        // PostgreSQL nests comments, and MySQL runs those that begin with `!` or `M!`.
        let is_nested = memchr::memmem::find(&inside[..=comment.len()], b"/*").is_some();
        if is_nested || comment.starts_with(b"!") || comment.starts_with(b"M!") {
            return None;
        }
        self.rest = &rest[2..];
        Some(Token::Space)
    }

    /// Text between two of the same quote, in which that quote is doubled.
    fn quoted(&mut self) -> Option<&'a [u8]> {
        let quote = self.rest[0];
        let mut end = 0;
        loop {
            end += 1 + memchr::memchr(quote, self.rest.get(end + 1..)?)?;
            if self.rest[end - 1] == b'\\' {
                return None;
            }
            end += 1;
            if self.rest.get(end) != Some(&quote) {
                return self.rest.split_off(..end);
            }
        }
    }

    /// `$tag$ … $tag$`.
    fn dollar_quoted(&mut self) -> Option<Token<'a>> {
        let (tag, inside) = self.rest.split_at(2 + memchr::memchr(b'$', &self.rest[1..])?);
        if self.dialect != Dialect::Postgres || !tag.iter().copied().all(is_in_word) {
            return None;
        }
        self.rest = &inside[memchr::memmem::find(inside, tag)? + tag.len()..];
        Some(Token::Value)
    }
}
