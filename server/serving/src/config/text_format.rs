//! Parses protobuf's text format, without a schema.
//!
//! The libraries for it need a whole schema. Most of Triton's describes settings that telegpu only names as ignored.

use anyhow::Result;
use telegpu_runtime::settings::TextFile;

const MAX_DEPTH: usize = 32;

/// A list stands as one field for each of its items.
#[derive(Default)]
pub struct Message(pub Vec<Field>);

pub struct Field {
    pub name: String,
    /// Where in the file its value starts.
    pub offset: usize,
    pub value: Value,
}

pub enum Value {
    /// A number, a flag, a member of an enum, or a string without its quotes.
    Scalar(String),
    Message(Message),
}

pub fn parse(file: &TextFile) -> Result<Message> {
    let mut parser = Parser { text: file.text.as_bytes(), offset: 0 };
    parser.message(None, 0).map_err(|problem| file.blame(parser.offset..parser.offset, problem))
}

struct Parser<'a> {
    text: &'a [u8],
    offset: usize,
}

type Parsed<T> = std::result::Result<T, &'static str>;

impl<'a> Parser<'a> {
    fn take_while(&mut self, most: usize, is_part: impl Fn(u8) -> bool) -> &'a [u8] {
        let rest = &self.text[self.offset..];
        let length = rest.iter().take(most).take_while(|&&byte| is_part(byte)).count();
        self.offset += length;
        &rest[..length]
    }

    /// Skips spaces and comments, and gives the byte that follows them.
    fn peek(&mut self) -> Option<u8> {
        loop {
            self.take_while(usize::MAX, |byte| byte.is_ascii_whitespace());
            match self.text.get(self.offset) {
                Some(b'#') => self.take_while(usize::MAX, |byte| byte != b'\n' && byte != b'\r'),
                next => return next.copied(),
            };
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.offset += usize::from(is_next);
        is_next
    }

    fn word(&mut self) -> Option<String> {
        self.peek();
        let word =
            self.take_while(usize::MAX, |byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte));
        (!word.is_empty()).then(|| String::from_utf8_lossy(word).into_owned())
    }

    fn message(&mut self, closer: Option<u8>, depth: usize) -> Parsed<Message> {
        if depth > MAX_DEPTH {
            return Err("its braces are nested too deeply");
        }
        let mut message = Message::default();
        while self.peek() != closer {
            self.peek().ok_or("the file ends inside a pair of braces; close it")?;
            let name = self.word().ok_or("a field's name must stand here, as in max_batch_size: 8")?;
            let has_colon = self.eat(b':');
            if !has_colon && !matches!(self.peek(), Some(b'{' | b'<' | b'[')) {
                return Err("a colon must follow a field's name, as in max_batch_size: 8");
            }
            if !self.eat(b'[') {
                message.0.push(self.field(name, depth)?);
            } else {
                while !self.eat(b']') {
                    message.0.push(self.field(name.clone(), depth)?);
                    if !self.eat(b',') && self.peek() != Some(b']') {
                        return Err("a comma or the list's closing bracket must stand here");
                    }
                }
            }
            let _ = self.eat(b',') || self.eat(b';');
        }
        self.offset += usize::from(closer.is_some());
        Ok(message)
    }

    fn field(&mut self, name: String, depth: usize) -> Parsed<Field> {
        let first = self.peek();
        let offset = self.offset;
        let value = if self.eat(b'{') {
            Value::Message(self.message(Some(b'}'), depth + 1)?)
        } else if self.eat(b'<') {
            Value::Message(self.message(Some(b'>'), depth + 1)?)
        } else if let Some(b'"' | b'\'') = first {
            Value::Scalar(self.strings()?)
        } else {
            Value::Scalar(self.word().ok_or("a value must stand here; put text in plain quotes")?)
        };
        Ok(Field { name, offset, value })
    }

    /// Strings that follow one another are one.
    fn strings(&mut self) -> Parsed<String> {
        let mut bytes = Vec::new();
        while let Some(quote @ (b'"' | b'\'')) = self.peek() {
            self.offset += 1;
            loop {
                match self.take_while(1, |byte| byte != b'\n').first() {
                    None => return Err("a string is not closed on its line"),
                    Some(&byte) if byte == quote => break,
                    Some(b'\\') => bytes.push(self.escaped().ok_or("a backslash starts no known escape")?),
                    Some(&byte) => bytes.push(byte),
                }
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn escaped(&mut self) -> Option<u8> {
        let number = |digits, radix| u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
        let octal = self.take_while(3, |byte| (b'0'..=b'7').contains(&byte));
        if !octal.is_empty() {
            return number(octal, 8);
        }
        match *self.take_while(1, |_| true).first()? {
            b'x' => number(self.take_while(2, |byte| byte.is_ascii_hexdigit()), 16),
            b'n' => Some(b'\n'),
            b'r' => Some(b'\r'),
            b't' => Some(b'\t'),
            other => Some(other).filter(u8::is_ascii_punctuation),
        }
    }
}
