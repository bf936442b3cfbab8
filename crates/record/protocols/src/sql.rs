//! The shape of an SQL statement: its keywords, names and operators, with `?` for each value.
//!
//! The text may be cut anywhere, and how a server reads a backslash depends on its settings. So
//! wherever it is unsure whether a value has ended, the shape ends instead.

use sqlparser::dialect::{MySqlDialect, PostgreSqlDialect};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Tokenizer, Word};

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

/// Appends the shape, and returns the statement's verb.
pub fn write_shape(text: &[u8], dialect: Dialect, shape: &mut String) -> &'static str {
    let readable = readable_start(text);
    let grammar: &dyn sqlparser::dialect::Dialect = match dialect {
        Dialect::Postgres => &PostgreSqlDialect {},
        Dialect::MySql => &MySqlDialect {},
    };
    // After an error, such as a string that does not end, this holds the tokens before it.
    let mut tokens = Vec::new();
    let outcome = Tokenizer::new(grammar, readable).tokenize_with_location_into_buf(&mut tokens);
    let mut is_cut = outcome.is_err() || readable.len() < text.len();
    let tokens = || tokens.iter().map(|token| &token.token);

    let first = tokens().find(|token| !matches!(token, Token::Whitespace(_) | Token::LParen));
    let verb_among = |verbs: &'static str| {
        let Some(Token::Word(word)) = first else { return None };
        verbs.split(' ').find(|verb| verb.eq_ignore_ascii_case(&word.value))
    };
    let Some(verb) = verb_among(QUERY_VERBS) else {
        let verb = verb_among(OTHER_VERBS).unwrap_or("SQL");
        shape.push_str(verb);
        return verb;
    };
    let (mut has_space, mut follows_value) = (false, false);
    for token in tokens() {
        if let Token::Whitespace(_) = token {
            has_space = !shape.is_empty();
            follows_value = false;
            continue;
        }
        // A further statement may be of the other kind.
        if *token == Token::SemiColon || shape.len() >= LONGEST_SHAPE {
            is_cut = *token != Token::SemiColon;
            break;
        }
        if std::mem::take(&mut has_space) {
            shape.push(' ');
        }
        follows_value = push_token(token, follows_value, shape);
    }
    if is_cut {
        shape.push_str(CUT);
    }
    verb
}

/// The text up to the first place that two servers could read in different ways.
fn readable_start(text: &[u8]) -> &str {
    let text = text.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let bytes = text.as_bytes();
    // MySQL runs the comments that begin with `!` or `M!`, depending on its version.
    let is_doubtful = |&at: &usize| {
        matches!(
            bytes[at..],
            [b'\\', b'\'' | b'"' | b'`', ..]
                | [b'/', b'*', b'!', ..]
                | [b'/', b'*', b'M', b'!', ..]
        )
    };
    let end = memchr::memchr2_iter(b'\\', b'/', bytes).find(is_doubtful);
    &text[..end.unwrap_or(text.len())]
}

/// Whatever is neither a name nor an operator is a value. Says whether this was one.
fn push_token(token: &Token, follows_value: bool, shape: &mut String) -> bool {
    let is_symbol = |byte: u8| byte.is_ascii_punctuation() && !b"'\"`$?\\".contains(&byte);
    match token {
        // As the `abc` of `12abc`.
        Token::Word(_) if follows_value => return true,
        Token::Word(word) if !is_value(word) => {
            shape.extend(word.quote_style);
            shape.push_str(&word.value);
            shape.extend(word.quote_style);
            return false;
        }
        Token::Word(_) | Token::Number(..) | Token::SingleQuotedString(_) => {}
        _ => {
            let text = token.to_string();
            if text.bytes().all(is_symbol) {
                text.bytes().for_each(|symbol| push_symbol(symbol, shape));
                return false;
            }
        }
    }
    if !follows_value {
        push_value(shape);
    }
    true
}

fn is_value(word: &Word) -> bool {
    let is_number = word.value.starts_with(|first: char| first.is_ascii_digit() || first == '$');
    // It introduces a string of bytes.
    let is_prefix = word.value.eq_ignore_ascii_case("_binary");
    word.quote_style.is_none()
        && (is_number || is_prefix || matches!(word.keyword, Keyword::TRUE | Keyword::FALSE))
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
