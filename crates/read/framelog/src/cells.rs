//! Lines into cells, and cells into numbers.

/// The lines of `text`, with the offsets that they start at. A CR LF gives an empty line too.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut start = 0;
    let ends = memchr::memchr2_iter(b'\n', b'\r', text).chain([text.len()]);
    ends.map(move |end| {
        let line = (start, &text[start..end]);
        start = end + 1;
        line
    })
}

/// Gives `take` the offset and the cells of each row that has any text.
pub fn each_row(text: &[u8], delimiter: u8, mut take: impl FnMut(usize, &[&[u8]])) {
    let mut take = |offset, cells: &[&[u8]]| {
        if cells.iter().any(|cell| !cell.trim_ascii().is_empty()) {
            take(offset, cells);
        }
    };
    if memchr::memchr(b'"', text).is_some() {
        let mut builder = csv::ReaderBuilder::new();
        let builder = builder.delimiter(delimiter).has_headers(false).flexible(true);
        let (mut reader, mut record) = (builder.from_reader(text), csv::ByteRecord::new());
        while let Ok(true) = reader.read_byte_record(&mut record) {
            let after = record.position().map_or(0, |position| position.byte() as usize);
            let line_ends = text[after..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
            take(after + line_ends, &record.iter().collect::<Vec<_>>());
        }
        return;
    }
    // The tools themselves quote nothing, and such text splits several times faster.
    let mut cells = Vec::new();
    for (offset, line) in lines(text) {
        split(line, delimiter, &mut cells);
        take(offset, &cells);
    }
}

/// Looks at eight bytes at a time.
#[inline]
fn split<'a>(line: &'a [u8], delimiter: u8, cells: &mut Vec<&'a [u8]>) {
    const LOW_BITS: u64 = u64::from_le_bytes([0x7f; 8]);
    let (words, tail) = line.as_chunks::<8>();
    let last = tail.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)).to_le_bytes();
    let mut start = 0;
    cells.clear();
    for (index, word) in words.iter().chain([&last]).enumerate() {
        let differences = u64::from_le_bytes(*word) ^ u64::from_le_bytes([delimiter; 8]);
        let mut equal = !((differences & LOW_BITS).wrapping_add(LOW_BITS) | differences | LOW_BITS);
        while equal != 0 {
            let end = 8 * index + equal.trailing_zeros() as usize / 8;
            cells.push(&line[start..end]);
            (start, equal) = (end + 1, equal & (equal - 1));
        }
    }
    cells.push(&line[start..]);
}

/// A cell that is neither a number nor a way of saying that there is none.
pub struct NotANumber;

pub type Cell<T> = Result<Option<T>, NotANumber>;

/// A cell's number times a million, which makes nanoseconds of milliseconds.
#[inline(never)]
pub fn millionths(cell: &[u8], decimal: u8) -> Cell<i64> {
    if cell == b"NA" {
        return Ok(None);
    }
    if let Some(plain) = plain_millionths(cell, decimal) {
        return Ok(Some(plain));
    }
    other_millionths(cell, decimal)
}

#[cold]
fn other_millionths(cell: &[u8], decimal: u8) -> Cell<i64> {
    match number(cell, decimal)? {
        Some(number) if number.abs() >= 1e12 => Err(NotANumber),
        number => Ok(number.map(|number| (number * 1e6).round() as i64)),
    }
}

#[inline(always)]
fn plain_millionths(cell: &[u8], decimal: u8) -> Option<i64> {
    let (sign, digits) = cell.strip_prefix(b"-").map_or((1, cell), |digits| (-1, digits));
    let (mut whole, mut len) = (0, 0);
    while let Some(digit @ 0..=9) =
        digits.get(len).filter(|_| len < 11).map(|b| b.wrapping_sub(b'0'))
    {
        (whole, len) = (10 * whole + i64::from(digit), len + 1);
    }
    let fraction = match &digits[len..] {
        _ if len == 0 => return None,
        [] => 0,
        [mark, fraction @ ..] if *mark == decimal => hundred_millionths(fraction)?,
        _ => return None,
    };
    Some(sign * (whole * 1_000_000 + (fraction + 50) / 100))
}

/// The first eight digits after the decimal mark.
#[inline(always)]
fn hundred_millionths(digits: &[u8]) -> Option<i64> {
    const ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);
    let word = match digits.split_first_chunk::<8>() {
        Some((first, rest)) => {
            rest.iter().all(u8::is_ascii_digit).then(|| u64::from_le_bytes(*first))?
        }
        None => digits.iter().rev().fold(ZEROS, |word, &digit| word << 8 | u64::from(digit)),
    };
    let values = word ^ ZEROS;
    if (values | values.wrapping_add(0x0606_0606_0606_0606)) & 0xf0f0_f0f0_f0f0_f0f0 != 0 {
        return None;
    }
    // Neighbouring digits, then pairs, then fours are joined, each step in one multiplication.
    let pairs = (values * 10 + (values >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000).wrapping_add(fours >> 32) & 0xffff_ffff) as i64)
}

/// Any number that a spreadsheet writes: with an exponent, or with its thousands set apart.
pub fn number(cell: &[u8], decimal: u8) -> Cell<f64> {
    let plain = str::from_utf8(cell).ok().filter(|_| decimal == b'.');
    if let Some(plain) = plain.and_then(|text| text.parse().ok()).filter(|n: &f64| n.is_finite()) {
        return Ok(Some(plain));
    }
    let text = String::from_utf8_lossy(cell.trim_ascii());
    if ["", "-", "NA", "N/A", "#N/A", "NaN"].iter().any(|none| text.eq_ignore_ascii_case(none)) {
        return Ok(None);
    }
    let bracketed = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let negated = bracketed.or(text.strip_suffix('-')).or(text.strip_prefix('−'));
    let (sign, text) = negated.map_or(("", &*text), |digits| ("-", digits));
    let (whole, fraction) = text.split_once(char::from(decimal)).unwrap_or((text, ""));
    let marks = ['.', ',', ' ', '\'', '’', '\u{a0}', '\u{202f}', char::REPLACEMENT_CHARACTER];
    if whole.split(marks).skip(1).any(|group| group.len() != 3) {
        return Err(NotANumber);
    }
    let plain = format!("{sign}{}.{fraction}", whole.replace(marks, ""));
    plain
        .trim_end_matches('.')
        .parse()
        .ok()
        .filter(|n: &f64| n.is_finite())
        .map(Some)
        .ok_or(NotANumber)
}

/// What a cell shows to be the decimal mark. One with three digits after it might set off thousands.
pub fn decimal_mark(cell: &[u8]) -> Option<u8> {
    let cell = cell.trim_ascii();
    let at = cell.iter().rposition(|byte| b".,".contains(byte))?;
    let (whole, mark, fraction) = (&cell[..at], cell[at], &cell[at + 1..]);
    let has_other_mark = whole.iter().any(|byte| b".,".contains(byte) && *byte != mark);
    let is_repeated = whole.contains(&mark);
    let is_number = !is_repeated && !fraction.is_empty() && fraction.iter().all(u8::is_ascii_digit);
    (is_number && (fraction.len() != 3 || has_other_mark || matches!(whole, b"0" | b"-0")))
        .then_some(mark)
}

/// The day, and the seconds into it, of PresentMon's `2025-1-31 9:05:00.123456789`.
pub fn date_time(cell: &[u8]) -> Option<(i32, f64)> {
    let (date, time) = str::from_utf8(cell).ok()?.trim().split_once([' ', 'T'])?;
    let date = chrono::NaiveDate::parse_from_str(date, "%Y-%m-%d").ok()?;
    let mut parts = time.splitn(3, ':').map(|part| part.replace(',', ".").parse::<f64>().ok());
    let seconds = 3600.0 * parts.next()?? + 60.0 * parts.next()?? + parts.next()??;
    seconds.is_finite().then_some((chrono::Datelike::num_days_from_ce(&date), seconds))
}
