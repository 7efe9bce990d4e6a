//! Reading a pickle of protocol 2 to 5 as inert records.
//!
//! A pickle is a program for a stack machine. Where Python would call a function or a class, this machine only
//! notes the name and the arguments. Values refer to each other by index, so sharing and cycles cost no memory
//! and no recursion. No kept crate does this: `serde-pickle` has neither persistent ids nor objects as keys.

/// Says what is wrong with some bytes. The caller adds the name of their file.
pub(super) type Parsed<T> = Result<T, String>;

pub(super) const MAX_VALUES: usize = 1 << 27;
/// Lookups are linear, and PyTorch's records have few fields.
const MAX_FIELDS: usize = 32;
/// Many values can share one text, and each would be hashed or copied.
const MAX_TEXT: usize = 4096;

type Id = u32;

enum Node<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// Bytes, a set or a huge number, of which an import needs none.
    Opaque,
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values, in turns.
    Dict(Vec<Id>),
    /// The name of a function, a class or a constant.
    Global {
        module: Id,
        name: Id,
    },
    /// What a call would return, with the state that it would then be given.
    Call {
        callee: Id,
        arguments: Id,
        state: Option<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
}

pub(super) struct Pickle<'a> {
    nodes: Vec<Node<'a>>,
    root: Id,
}

#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    nodes: &'a [Node<'a>],
    id: Id,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Parsed<Self> {
        if bytes.first() != Some(&PROTO) {
            return Err("it does not begin as a pickle does".into());
        }
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        loop {
            let at = bytes.len() - machine.rest.len();
            match machine.step() {
                Ok(None) => {}
                Ok(Some(root)) => return Ok(Self { nodes: machine.nodes, root }),
                Err(fault) => return Err(format!("at byte {at}, its pickle {fault}")),
            }
        }
    }

    pub fn root(&self) -> Value<'_> {
        Value { nodes: &self.nodes, id: self.root }
    }
}

impl<'a> Value<'a> {
    fn node(self) -> &'a Node<'a> {
        &self.nodes[self.id as usize]
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    pub fn is_none(self) -> bool {
        matches!(self.node(), Node::None)
    }

    pub fn count(self) -> Option<usize> {
        let Node::Int(int) = *self.node() else { return None };
        int.try_into().ok()
    }

    /// As in Python, `True` is 1.
    pub fn number(self) -> Option<f64> {
        match *self.node() {
            Node::Bool(bool) => Some(bool.into()),
            Node::Int(int) => Some(int as f64),
            Node::Float(float) => Some(float),
            _ => None,
        }
    }

    pub fn text(self) -> Option<&'a str> {
        let Node::Text(text) = *self.node() else { return None };
        (text.len() <= MAX_TEXT).then_some(text)
    }

    pub fn items(self) -> Option<impl ExactSizeIterator<Item = Self>> {
        let Node::Sequence(items) = self.node() else { return None };
        Some(items.iter().map(move |&id| self.at(id)))
    }

    pub fn item(self, index: usize) -> Option<Self> {
        let Node::Sequence(items) = self.node() else { return None };
        items.get(index).map(|&id| self.at(id))
    }

    pub fn pairs(self) -> Option<impl ExactSizeIterator<Item = (Self, Self)>> {
        let Node::Dict(items) = self.node() else { return None };
        Some(items.chunks_exact(2).map(move |pair| (self.at(pair[0]), self.at(pair[1]))))
    }

    /// The name of a function, a class or a constant, if it is in `torch` or a module of that.
    pub fn torch_name(self) -> Option<&'a str> {
        let Node::Global { module, name } = *self.node() else { return None };
        let is_torch = self.at(module).text()?.split('.').next() == Some("torch");
        self.at(name).text().filter(|_| is_torch)
    }

    /// The [name](Self::torch_name) of what would be called to make this value, and the arguments.
    pub fn call(self) -> Option<(&'a str, Self)> {
        let Node::Call { callee, arguments, .. } = *self.node() else { return None };
        Some((self.at(callee).torch_name()?, self.at(arguments)))
    }

    pub fn state(self) -> Option<Self> {
        let Node::Call { state, .. } = *self.node() else { return None };
        state.map(|id| self.at(id))
    }

    /// An attribute of an object.
    pub fn field(self, name: &str) -> Option<Self> {
        let mut fields = self.state()?.pairs()?.take(MAX_FIELDS);
        fields.find(|(key, _)| key.text() == Some(name)).map(|(_, value)| value)
    }

    pub fn persistent_id(self) -> Option<Self> {
        let Node::Persistent(id) = *self.node() else { return None };
        Some(self.at(id))
    }
}

// The opcodes, under the names of Python's `pickletools`.
const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const POP: u8 = b'0';
const POP_MARK: u8 = b'1';
const MEMOIZE: u8 = 0x94;
const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';
const APPEND: u8 = b'a';
const APPENDS: u8 = b'e';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';
const ADDITEMS: u8 = 0x90;
const BUILD: u8 = b'b';
const NONE: u8 = b'N';
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const BININT: u8 = b'J';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const LONG1: u8 = 0x8a;
const LONG4: u8 = 0x8b;
const BINFLOAT: u8 = b'G';
const SHORT_BINUNICODE: u8 = 0x8c;
const BINUNICODE: u8 = b'X';
const SHORT_BINBYTES: u8 = b'C';
const BINBYTES: u8 = b'B';
const BYTEARRAY8: u8 = 0x96;
const EMPTY_TUPLE: u8 = b')';
const TUPLE: u8 = b't';
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const EMPTY_LIST: u8 = b']';
const EMPTY_DICT: u8 = b'}';
const EMPTY_SET: u8 = 0x8f;
const FROZENSET: u8 = 0x91;
const GLOBAL: u8 = b'c';
const STACK_GLOBAL: u8 = 0x93;
const REDUCE: u8 = b'R';
const NEWOBJ: u8 = 0x81;
const NEWOBJ_EX: u8 = 0x92;
const BINPERSID: u8 = b'Q';

const TOO_FEW: &str = "takes a value that is not on the stack";

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<Id>,
    /// The stack's height at each open mark.
    marks: Vec<u32>,
    memo: Vec<Id>,
}

impl<'a> Machine<'a> {
    /// Does one operation. The last one returns the pickle's value. An error completes "the pickle ...".
    fn step(&mut self) -> Parsed<Option<Id>> {
        if self.nodes.len().max(self.stack.len() + self.marks.len() + self.memo.len()) > MAX_VALUES
        {
            return Err(format!("has more than {MAX_VALUES} values, which is the limit"));
        }
        match self.take(1)?[0] {
            STOP => return self.pop().map(Some),
            PROTO => _ = self.take(1)?,
            FRAME => _ = self.take(8)?,
            MARK => self.marks.push(self.stack.len() as u32),
            POP => _ = self.pop()?,
            POP_MARK => _ = self.pop_to_mark()?,
            MEMOIZE => self.memo.push(self.top()?),
            BINPUT => self.put(1)?,
            LONG_BINPUT => self.put(4)?,
            BINGET => self.get(1)?,
            LONG_BINGET => self.get(4)?,
            APPEND => self.pop_last(1).and_then(|items| self.extend(items))?,
            SETITEM => self.pop_last(2).and_then(|items| self.extend(items))?,
            APPENDS | SETITEMS | ADDITEMS => {
                self.pop_to_mark().and_then(|items| self.extend(items))?
            }
            BUILD => {
                let (given, object) = (self.pop()?, self.top()?);
                let Node::Call { state, .. } = &mut self.nodes[object as usize] else {
                    return Err("gives a state to what is no object".into());
                };
                *state = Some(given);
            }
            opcode => {
                let id = self.make(opcode).map(|node| self.add(node))?;
                self.stack.push(id);
            }
        }
        Ok(None)
    }

    /// Does an operation that makes a value.
    fn make(&mut self, opcode: u8) -> Parsed<Node<'a>> {
        Ok(match opcode {
            NONE => Node::None,
            NEWTRUE | NEWFALSE => Node::Bool(opcode == NEWTRUE),
            BININT1 => Node::Int(self.unsigned(1)? as i64),
            BININT2 => Node::Int(self.unsigned(2)? as i64),
            BININT => signed(self.take(4)?),
            LONG1 => signed(self.take_counted(1)?),
            LONG4 => signed(self.take_counted(4)?),
            BINFLOAT => Node::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())),
            SHORT_BINUNICODE => text(self.take_counted(1)?),
            BINUNICODE => text(self.take_counted(4)?),
            SHORT_BINBYTES => self.take_counted(1).map(|_| Node::Opaque)?,
            BINBYTES => self.take_counted(4).map(|_| Node::Opaque)?,
            BYTEARRAY8 => self.take_counted(8).map(|_| Node::Opaque)?,
            EMPTY_TUPLE | EMPTY_LIST => Node::Sequence(Vec::new()),
            TUPLE => Node::Sequence(self.pop_to_mark()?),
            TUPLE1..=TUPLE3 => Node::Sequence(self.pop_last(usize::from(opcode - TUPLE1) + 1)?),
            EMPTY_DICT => Node::Dict(Vec::new()),
            EMPTY_SET => Node::Opaque,
            FROZENSET => self.pop_to_mark().map(|_| Node::Opaque)?,
            GLOBAL => Node::Global { module: self.line()?, name: self.line()? },
            STACK_GLOBAL => Node::Global { name: self.pop()?, module: self.pop()? },
            REDUCE | NEWOBJ | NEWOBJ_EX => {
                if opcode == NEWOBJ_EX {
                    self.pop()?;
                }
                Node::Call { arguments: self.pop()?, callee: self.pop()?, state: None }
            }
            BINPERSID => Node::Persistent(self.pop()?),
            _ => return Err(format!("has the unknown opcode {opcode:#04x}")),
        })
    }

    fn add(&mut self, node: Node<'a>) -> Id {
        self.nodes.push(node);
        self.nodes.len() as Id - 1
    }

    fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| "ends too early".into())
    }

    fn unsigned(&mut self, width: usize) -> Parsed<u64> {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(self.take(width)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count, which has this width.
    fn take_counted(&mut self, width: usize) -> Parsed<&'a [u8]> {
        let len = self.unsigned(width)?;
        self.take(len as usize)
    }

    fn line(&mut self) -> Parsed<Id> {
        let len = self.rest.iter().take_while(|&&byte| byte != b'\n').count();
        let line = self.take(len + 1)?;
        Ok(self.add(text(&line[..len])))
    }

    fn top(&self) -> Parsed<Id> {
        self.stack.last().copied().ok_or_else(|| TOO_FEW.into())
    }

    fn pop(&mut self) -> Parsed<Id> {
        self.stack.pop().ok_or_else(|| TOO_FEW.into())
    }

    fn pop_last(&mut self, count: usize) -> Parsed<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or(TOO_FEW)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Parsed<Vec<Id>> {
        let mark = self.marks.pop().ok_or("closes a mark that it has not opened")?;
        self.pop_last(self.stack.len().checked_sub(mark as usize).ok_or(TOO_FEW)?)
    }

    /// Adds items to the container on top of the stack.
    fn extend(&mut self, items: Vec<Id>) -> Parsed<()> {
        let container = self.top()?;
        match &mut self.nodes[container as usize] {
            Node::Sequence(all) => all.extend(items),
            Node::Dict(all) if items.len().is_multiple_of(2) => all.extend(items),
            Node::Call { .. } | Node::Opaque => {}
            _ => return Err("adds items to what cannot take them".into()),
        }
        Ok(())
    }

    /// Python numbers the memo's entries in order, so an index cannot make the memo large.
    fn put(&mut self, width: usize) -> Parsed<()> {
        if self.unsigned(width)? != self.memo.len() as u64 {
            return Err("numbers its shared values out of order".into());
        }
        self.memo.push(self.top()?);
        Ok(())
    }

    fn get(&mut self, width: usize) -> Parsed<()> {
        let index = self.unsigned(width)? as usize;
        self.stack.push(*self.memo.get(index).ok_or("refers to a value that it does not have")?);
        Ok(())
    }
}

/// From two's complement, lowest byte first.
fn signed(bytes: &[u8]) -> Node<'static> {
    let is_negative = bytes.last().is_some_and(|&last| last >= 0x80);
    let mut all = [if is_negative { 0xff } else { 0 }; 8];
    let Some(low) = all.get_mut(..bytes.len()) else { return Node::Opaque };
    low.copy_from_slice(bytes);
    Node::Int(i64::from_le_bytes(all))
}

/// Python writes a path that is not UTF-8 with lone surrogates.
fn text(bytes: &[u8]) -> Node<'_> {
    str::from_utf8(bytes).map_or(Node::Opaque, Node::Text)
}
