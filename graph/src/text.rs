//! Formats values, and text that somebody else wrote, for use in messages.

use std::fmt;
use std::io::Write;

/// A caller's text: quoted, with control characters escaped, and cut short if long.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 80;
        match self.0.char_indices().nth(SHOWN) {
            Some((end, _)) => write!(f, "{:?}…", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// The first few names, quoted, and a count of the rest.
pub fn quoted_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(8).map(|name| Quoted(name).to_string()).collect();
    match (shown.is_empty(), names.count()) {
        (true, _) => "none".to_owned(),
        (false, 0) => shown.join(", "),
        (false, rest) => format!("{} and {rest} more", shown.join(", ")),
    }
}

/// Escapes control characters, so that text cannot steer a terminal or forge a line.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders_text {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Prints a line on stderr. Unlike `eprintln!`, it goes on if nobody reads that, since the work matters more.
pub fn say(line: impl fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// A count of bytes, shown as `1.5 GiB`.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0).display().iec().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(Quoted("a\x1b[2J\n").to_string(), r#""a\u{1b}[2J\n""#);
        assert_eq!(printable("3×4\x1b\n"), r"3×4\u{1b}\n");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(Quoted(&"é".repeat(500)).to_string(), format!("\"{}\"…", "é".repeat(80)));
    }
}
