/* Puts side by side what a process's first backtrace runs and reads. The kernel maps a file's pages 64 KiB or more at a
   time, so the same functions cost a megabyte of resident memory where the compiler leaves them. A pattern that no
   longer matches costs only that. */
SECTIONS {
  .text.first_walk : {
    *(.text.unspool_backtrace .text.unspool_trace_here .text.unspool_trace_interrupted)
    *(.text.*unspool_live3own[0-9]* .text.*unspool4walk8in_place* .text.*unspool4walk4memo*)
    *(.text.*unspool4arch* .text.*unspool4rule* .text.*unspool7support7storage* .text.*unspool6lookup*)
    *(.text.*unspool7sources5dwarf* .text.*unspool7sources5image* .text.*unspool7sources7Scratch*)
    *(.text.*unspool7sources4code*3new1* .text.*unspool7sources4code*6new_in* .text.*unspool7sources4code*8anywhere*)
    *(.text.*unspool6quirks2v8* .text.*unspool6quirks6libgcc* .text.*unspool6module4site*)
    *(.text.*drop_in_place*unspool..walk* .text.*Chain*try_fold* .text.*unspool..sources..Table*)
    *(.text.*drop_in_place*unspool..sources* .text.*smallvec*)
  }
} INSERT BEFORE .text;
