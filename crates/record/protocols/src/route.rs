//! The shape of a request's path.

/// Stands for a segment that may be anybody's data.
pub const VARIABLE: &str = "{id}";

const MAX_SEGMENTS: usize = 12;
const LONGEST_SEGMENT: usize = 40;
const LONGEST_WORD: usize = 15;
const LONGEST_EXTENSION: usize = 5;
const SHORTEST_HEX_ID: usize = 7;

/// The segments of a request's target, without its host, its query or what else may be secret.
pub fn segments(target: &str) -> impl Iterator<Item = &str> {
    let target = target.split(['?', '#']).next().unwrap_or_default();
    let path = target.strip_prefix('/').or_else(|| {
        let (_scheme, rest) = target.split_once("://")?;
        // A password before the host can hold a slash.
        let rest = rest.rsplit('@').next()?;
        Some(rest.split_once('/').map_or("", |(_host, path)| path))
    });
    let segments = path.into_iter().flat_map(|path| path.split('/')).take(MAX_SEGMENTS);
    segments.map(|segment| if is_fixed(segment) { segment } else { VARIABLE })
}

/// Whether it reads like something that a programmer wrote: `line-items`, `v2` or `index.html`.
fn is_fixed(segment: &str) -> bool {
    let (stem, extension) = segment.rsplit_once('.').unwrap_or((segment, ""));
    // `.well-known` has no stem, and `example.com` is an address.
    let (stem, extension) = if stem.is_empty() { (extension, "") } else { (stem, extension) };
    segment.len() <= LONGEST_SEGMENT
        && stem.split(['-', '_']).all(is_word)
        && (extension.is_empty() || is_file_extension(extension))
}

fn is_file_extension(extension: &str) -> bool {
    const KNOWN: &str =
        "css csv gif htm html ico jpeg jpg js json map pdf php png svg txt woff woff2 xml";
    extension.len() <= LONGEST_EXTENSION && KNOWN.split(' ').any(|known| known == extension)
}

fn is_word(word: &str) -> bool {
    let letters = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
    if letters.len() < word.len() {
        return letters == "v" && word.len() <= 3 || ["oauth2", "s3"].contains(&word);
    }
    let bytes = word.as_bytes();
    // In camel case each capital begins a word. Random letters have many more.
    let humps_are_words = bytes.split(u8::is_ascii_uppercase).skip(1).all(|rest| rest.len() >= 3);
    let is_hex = bytes.len() >= SHORTEST_HEX_ID && bytes.iter().all(u8::is_ascii_hexdigit);
    bytes.iter().all(u8::is_ascii_alphabetic)
        && bytes.split(u8::is_ascii_uppercase).all(|part| part.len() <= LONGEST_WORD)
        && humps_are_words
        && !is_hex
}
